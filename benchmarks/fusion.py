"""Runs a manifest with each part of fusion added in turn, beside what the simulator predicts from the first run."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import Run, measure, run_command
from rlhfuse.data.rows import read_rows
from rlhfuse.errors import exit_status
from rlhfuse.plan.forecasts import Forecaster
from rlhfuse.plan.recorded import read_run
from rlhfuse.planning.topology import plan_workers
from rlhfuse.preflight import check_models
from rlhfuse.spec.loading import load_job

VARIANTS = {
    "unfused": ["fusion.interStage=false"],
    "streaming": ["fusion.migration.ratio=0", "fusion.earlyGradients=false"],
    "migration": ["fusion.earlyGradients=false"],
    "fused": [],
    "no-migration": ["fusion.migration.ratio=0"],
    "generator": ["workers={trainer: {replicas: 1}, generation: {replicas: 1}}"],
    "scorer": ["workers={trainer: {replicas: 1}, reward: {replicas: 1}}"],
    "alone": ["workers={trainer: {replicas: 1}}"],
}
HEADER = "variant        tokens  step, s  speed-up   idle  moved  early   GB | predicted, s  error   idle    GB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:4])
    parser.add_argument("--rounds", type=int, default=1, help="run the variants in turn this many times")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs' metrics, samples and traces")
    arguments = parser.parse_args()
    spec = load_job(arguments.manifest, arguments.set).spec
    sizes = check_models(spec, read_rows(spec.data))
    # A worker has the same cores in every layout, as it would have the same GPU.
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(plan_workers(spec.workers))))

    runs: dict[str, list[Run]] = {name: [] for name in arguments.variants}
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        # Or the first variant alone would pay for cold files and memory.
        measure(run_command(arguments.manifest, [*arguments.set, "training.steps=1"]), OMP_NUM_THREADS=threads)
        for number in range(arguments.rounds):
            for name, so_far in runs.items():
                settings, folder = [*arguments.set, *VARIANTS[name]], root / f"{name}-{number}"
                so_far.append(
                    run := measure(run_command(arguments.manifest, settings), folder, OMP_NUM_THREADS=threads)
                )
                for large in ("model", "checkpoints"):
                    shutil.rmtree(folder / large)

                first, variant = (
                    read_run(root / f"{arguments.variants[0]}-0", spec),
                    load_job(arguments.manifest, settings),
                )
                forecaster = Forecaster(sizes, first.hardware, first.spans, read_run(folder, spec).steps)
                *_, predicted, memory = forecaster.forecast(variant.spec, variant.spec.fusion.migration.ratio)
                rates = [fmean(each.tokens_per_second for each in runs[key]) for key in (name, arguments.variants[0])]
                seconds, tokens = run.mean("step_seconds"), run.mean("completion_tokens")
                print(
                    f"{name:13}{tokens:8.0f}{seconds:9.2f}{rates[0] / rates[1]:9.3f}x{run.mean('idle_share'):7.1%}"
                    f"{run.mean('migrated_samples'):7.1f}{run.mean('early_gradient_tokens') / tokens:7.0%}"
                    f"{run.largest_process_bytes / 1e9:5.1f} |{predicted.step_seconds:13.2f}"
                    f"{predicted.step_seconds / seconds - 1:+7.1%}{predicted.idle_share:7.1%}{memory / 1e9:6.1f}",
                    flush=True,
                )
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
