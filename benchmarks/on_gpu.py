"""GRPO on random weights in real model shapes: rlhfuse beside a plain transformers loop, and TRL if installed."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import random_models
from arithmetic import Work, matrix_rate
from measuring import Run, measure, run_command
from rlhfuse.errors import JobError, UserError, exit_status
from rlhfuse.planning.trace import Trace
from rlhfuse.planning.work import Activity
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.loading import load_job

# Dense bfloat16, as NVIDIA states them. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}
REWARD = "def score(completion_ids, **_):\n    return [sum(ids) % 100 / 100 for ids in completion_ids]\n"


class Load(NamedTuple):
    prompts: int
    prompt_tokens: int
    mean_length: int
    max_new_tokens: int


FULL, TINY = Load(32, 128, 200, 1024), Load(4, 16, 12, 64)


class Side(NamedTuple):
    run: Run
    """Without its first step, which pays for warming up."""
    devices: int = 1
    trainers: int = 1


def write_job(shape: str, load: Load, folder: Path) -> Path:
    random_models.save(shape, load.mean_length, folder / "actor")
    draws = np.random.default_rng(0)
    lengths = np.linspace(load.prompt_tokens / 2, load.prompt_tokens * 3 / 2, load.prompts).round().astype(int)
    prompts = (" ".join(map(random_models.word, draws.integers(2, 500, (length,)).tolist())) for length in lengths)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    (folder / "rewards.py").write_text(REWARD)
    spec = {
        "algorithm": {"name": "grpo", "groupSize": 8, "klCoefficient": 0.04},
        "models": {"actor": {"path": "actor"}},
        "data": {"path": "prompts.jsonl"},
        "rewards": [{"type": "python", "function": "rewards.py:score"}],
        "sampling": {"maxNewTokens": load.max_new_tokens},
        # The optimizer does all its work, and the lengths stay as they were set.
        "training": {"steps": 4, "promptsPerStep": load.prompts, "learningRate": 0},
        "workers": {"generation": {"engine": "torch"}},
    }
    job = {"apiVersion": "rlhfuse.io/v1alpha1", "kind": "RLHFJob", "metadata": {"name": "bench"}, "spec": spec}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def visible_gpus() -> list[str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",") if chosen else [str(index) for index in range(torch.cuda.device_count())]


def run_rlhfuse(manifest: Path, settings: list[str], spec: JobSpec) -> Side:
    output, gpus, trainers = manifest.with_name("run"), visible_gpus(), spec.workers.trainer.ranks
    run = measure(run_command(manifest, settings), output, CUDA_VISIBLE_DEVICES=",".join(gpus))
    traces = [Trace.from_json(file.read_bytes()) for file in sorted(output.glob("traces/*.json"))]
    training = (Activity.GRADIENT, Activity.REDUCE, Activity.OPTIMIZE)
    for line, trace in zip(run.steps, traces, strict=True):  # early gradients lie outside the stage's own seconds
        spent = sum(span.seconds for span in trace.spans if span.activity in training)
        line["training_seconds"] = max(line["training_seconds"], spent / trainers)
    devices = max(1, min(len(gpus), len(traces[0].workers)))
    return Side(replace(run, steps=run.steps[1:]), devices, min(devices, trainers))


def run_other(script: str, manifest: Path, settings: list[str], micro_batch: int) -> Side:
    command = [str(Path(__file__).with_name(script)), str(manifest), *(f"--set={each}" for each in settings)]
    run = measure([*command, f"--micro-batch={micro_batch}"], CUDA_VISIBLE_DEVICES=",".join(visible_gpus()[:1]))
    return Side(replace(run, steps=run.steps[1:]))


def column(side: Side, work: Work, prompt_tokens: int, peak: float) -> dict[str, str]:
    run = side.run
    operations = work.per_prompt_token * prompt_tokens + work.per_completion_token * run.mean("completion_tokens")
    in_training = operations * work.training_share / run.mean("training_seconds") / side.trainers
    return {
        "devices": str(side.devices),
        "completion tokens a second": f"{run.tokens_per_second:.0f}",
        "completion tokens a step": f"{run.mean('completion_tokens'):.0f}",
        "seconds a step": f"{run.mean('step_seconds'):.2f}",
        **{f"  {stage}": f"{run.mean(f'{stage}_seconds'):.2f}" for stage in ("generation", "training")},
        "FLOP utilisation, whole step": f"{operations / run.mean('step_seconds') / side.devices / peak:.1%}",
        "FLOP utilisation, training": f"{in_training / peak:.1%}",
    }


def compare(shape: str, settings: list[str], micro_batch: int, peak: float) -> bool:
    """Returns whether every side ran. One that runs out of memory does not stop the others."""
    load, sides = TINY if shape == "tiny" else FULL, dict[str, Side]()
    others = {"plain": "plain_side.py"} | ({"TRL": "trl_side.py"} if find_spec("trl") else {})
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_job(shape, load, Path(folder))
        spec = load_job(manifest, settings).spec
        if spec.algorithm.name != "grpo" or spec.training.mini_batches * spec.training.epochs != 1:
            raise UserError("the comparison is for grpo with one update a step")
        if spec.training.steps < 2:
            raise UserError("training.steps: the first step is not counted, so there must be at least 2")
        work = Work.of(spec)
        for name in ["rlhfuse", *others]:
            try:
                sides[name] = (
                    run_other(others[name], manifest, settings, micro_batch)
                    if name in others
                    else run_rlhfuse(manifest, settings, spec)
                )
            except JobError as error:
                print(f"{shape} failed on {name}: {error}", file=sys.stderr)

    prompt_tokens = spec.training.prompts_per_step * load.prompt_tokens
    columns = [column(side, work, prompt_tokens, peak) for side in sides.values()]
    print(f"\n{shape:30}" + "".join(f"{name:>10}" for name in sides))
    for row in columns[0] if columns else ():
        print(f"{row:30}" + "".join(f"{each[row]:>10}" for each in columns))
    rates = {name: side.run.tokens_per_second / side.devices for name, side in sides.items()}
    for name in (name for name in others if {name, "rlhfuse"} <= rates.keys()):
        print(f"for each device, rlhfuse is {rates['rlhfuse'] / rates[name]:.2f}x {name}", flush=True)
    return len(sides) > len(others)


def peak_rate(device: str, stated: float | None) -> float:
    if tflops := stated or next((rate for name, rate in PEAK_TFLOPS.items() if name in device), None):
        return tflops * 1e12
    if torch.cuda.is_available():
        raise UserError(f"give the dense bfloat16 rate of {device} with --peak-tflops")
    return matrix_rate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=random_models.SHAPES, default=["0.5B", "1.5B"])
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--micro-batch", type=int, default=8, help="samples in a pass of the plain loop and of TRL")
    parser.add_argument("--peak-tflops", type=float, help="one device's dense bfloat16 rate (default: by its name)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and arguments.shapes != ["tiny"]:
        raise UserError(f"this needs a GPU, and torch {torch.__version__} finds none; --shapes tiny runs on a CPU")
    transformers.logging.disable_progress_bar()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    peak = peak_rate(device, arguments.peak_tflops)
    print(f"{device} at {peak / 1e12:.3g} TFLOP/s; torch {torch.__version__}", flush=True)
    have_run = [compare(shape, arguments.set, arguments.micro_batch, peak) for shape in arguments.shapes]
    return 0 if all(have_run) else 1


if __name__ == "__main__":
    sys.exit(exit_status(main))
