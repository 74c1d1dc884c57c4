"""Times a manifest's training stage with serial and with fused pipelines, beside the run's own prediction."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from measuring import Run, measure, run_command
from rlhfuse.errors import exit_status

VARIANTS = {
    "serial": ["fusion.intraStage=false"],
    "fused": [],
    "whole": ["workers.trainer.pipelineParallel=1", "fusion.earlyGradients=false"],
    "sharded": ["workers.trainer.pipelineParallel=1", "workers.trainer.fullySharded=true"],
    "megatron": ["workers.trainer.backend=megatron"],
    "tensor": ["workers.trainer.pipelineParallel=1", "workers.trainer.tensorParallel=2"],
}
HEADER = "variant   training, s  speed-up  sync, s    GB | predicted, s  error  worst step"
_WARM = slice(2, None)  # the first step pays for fresh memory, and the second is predicted from it alone


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["serial", "fused"])
    parser.add_argument("--rounds", type=int, default=1, help="run the variants in turn this many times")
    arguments = parser.parse_args()

    runs: dict[str, list[Run]] = {name: [] for name in arguments.variants}
    print(HEADER)
    for _ in range(arguments.rounds):
        for name, so_far in runs.items():
            command = run_command(arguments.manifest, [*arguments.set, *VARIANTS[name]])
            so_far.append(run := measure(command, OMP_NUM_THREADS="1"))
            first, own = (fmean(map(_per_token, runs[key])) for key in (arguments.variants[0], name))
            seconds = run.mean("training_seconds", _WARM)
            line = f"{name:9}{seconds:12.2f}{first / own:9.3f}x{run.mean('sync_seconds', _WARM):9.2f}"
            print(f"{line}{run.largest_process_bytes / 1e9:6.1f} |{_prediction(run)}", flush=True)
    return 0


def _per_token(run: Run) -> float:
    return run.mean("training_seconds", _WARM) / run.mean("completion_tokens", _WARM)


def _prediction(run: Run) -> str:
    if "predicted_training_seconds" not in run.steps[0]:
        return ""
    predicted = run.mean("predicted_training_seconds", _WARM)
    worst = max((s["predicted_training_seconds"] / s["training_seconds"] - 1 for s in run.steps[_WARM]), key=abs)
    return f"{predicted:13.2f}{predicted / run.mean('training_seconds', _WARM) - 1:+7.1%}{worst:+12.1%}"


if __name__ == "__main__":
    sys.exit(exit_status(main))
