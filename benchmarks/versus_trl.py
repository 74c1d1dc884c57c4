"""Runs one GRPO manifest on rlhfuse and then on TRL, on the CPU, and prints them side by side."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from arithmetic import Work, matrix_rate
from measuring import Run, measure
from rlhfuse.errors import UserError, exit_status
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.loading import load_job

REWARD_WINDOW = 5


def run_trl(job: list[str], micro_batch: int) -> Run:
    return measure([str(Path(__file__).with_name("trl_side.py")), *job, "--micro-batch", str(micro_batch)])


def best_micro_batch(job: list[str], samples: int) -> int:
    """Tries each size that divides the batch, from the smallest, until one is clearly slower.

    It times the second step, since the first pays for fresh memory, and larger sizes need more of it.
    """
    seconds: dict[int, float] = {}
    for size in (size for size in range(1, samples + 1) if samples % size == 0):
        seconds[size] = run_trl([*job, "--set", "training.steps=2"], size).steps[-1]["step_seconds"]
        print(f"TRL with micro-batches of {size}: {seconds[size]:.1f} s for the second step", flush=True)
        if seconds[size] > 1.02 * min(seconds.values()):
            break
    return min(seconds, key=lambda size: seconds[size])


def column(run: Run, operations_per_step: float, rate: float) -> dict[str, str]:
    stages = ("generation", "scoring", "training")
    return {
        "completion tokens a second": f"{run.tokens_per_second:.1f}",
        "completion tokens a step": f"{run.mean('completion_tokens'):.0f}",
        "seconds a step": f"{run.mean('step_seconds'):.2f}",
        **{f"  {stage}": f"{run.mean(f'{stage}_seconds'):.2f}" for stage in stages},
        "peak memory, GB": f"{run.peak_bytes / 1e9:.2f}",
        "share of the matrix rate": f"{operations_per_step / rate / run.mean('step_seconds'):.0%}",
        f"reward, first {REWARD_WINDOW} steps": f"{run.mean('reward_mean', slice(REWARD_WINDOW)):.3f}",
        f"reward, last {REWARD_WINDOW} steps": f"{run.mean('reward_mean', slice(-REWARD_WINDOW, None)):.3f}",
    }


def report(spec: JobSpec, ours: Run, theirs: Run, micro_batch: int) -> None:
    work, rate = Work.of(spec), matrix_rate()
    prompts = work.per_prompt_token * ours.mean("prompt_tokens")
    left, right = (
        column(run, prompts + work.per_completion_token * run.mean("completion_tokens"), rate) for run in (ours, theirs)
    )
    print(f"{'':28}{'rlhfuse':>10}{'TRL':>10}")
    for name in left:
        print(f"{name:28}{left[name]:>10}{right[name]:>10}")
    print(f"rlhfuse is {ours.tokens_per_second / theirs.tokens_per_second:.2f}x TRL over {len(ours.steps)} steps")
    print(f"TRL {version('trl')} with micro-batches of {micro_batch}; matrix rate {rate / 1e9:.0f} GFLOP/s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--trl-micro-batch", type=int, help="samples in TRL's micro-batch (default: found by trial)")
    arguments = parser.parse_args()
    spec = load_job(arguments.manifest, arguments.set).spec
    if spec.algorithm.name != "grpo" or spec.training.mini_batches * spec.training.epochs != 1:
        raise UserError("the comparison is for grpo with one update a step")
    job = [str(arguments.manifest), *(f"--set={override}" for override in arguments.set)]
    samples = spec.training.prompts_per_step * spec.algorithm.group_size

    ours = measure(["-m", "rlhfuse", "run", *job])
    micro_batch = arguments.trl_micro_batch or best_micro_batch(job, samples)
    report(spec, ours, run_trl(job, micro_batch), micro_batch)
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
