"""Gathers what is known of a job's costs and lengths, and prints the forecasts as comments over a manifest fragment."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from rlhfuse.data.rows import read_rows
from rlhfuse.errors import UserError
from rlhfuse.plan.forecasts import Forecast, Forecaster
from rlhfuse.plan.layouts import Layout, layouts_of
from rlhfuse.plan.lengths import log_normal, prompt_lengths, reshaped
from rlhfuse.plan.parallelism import worth_forecasting
from rlhfuse.plan.recorded import profile, read_run
from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.tuning import FIRST_RATIO
from rlhfuse.preflight import check_models
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.loading import load_job
from rlhfuse.spec.workers import MAX_REPLICAS

MAX_PLANNED_SAMPLES = 1 << 15
_CROWDED = 0.9  # of a worker's memory: scoring models may then be taking the room of its KV cache
_HEADER = "trainer generation reward  ratio  step, s   idle  GB a worker  tensor x stages x copies"


@dataclass(frozen=True)
class Options:
    workers: int | None
    from_run: Path | None
    device: Sequence[float] | None
    median_tokens: int | None

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= MAX_REPLICAS:
            raise UserError(f"--workers: should be from 1 to {MAX_REPLICAS}")
        if not all(1e-6 <= figure <= 1e9 for figure in self.device or ()):
            raise UserError("--device: each figure should be a positive number")
        if self.median_tokens is not None and (self.median_tokens < 1 or self.from_run or not self.device):
            raise UserError(
                "--median-tokens: is a positive number, for --device when there is no run to take lengths from"
            )


def print_plan(manifest: Path, overrides: Sequence[str], options: Options) -> None:
    spec = load_job(manifest, overrides).spec
    if (samples := spec.training.prompts_per_step * spec.algorithm.group_size) > MAX_PLANNED_SAMPLES:
        raise UserError(f"the job has {samples:,} samples a step, and plan simulates {MAX_PLANNED_SAMPLES:,} at most")
    forecaster, basis = _forecaster(manifest, overrides, spec, options)
    memory = forecaster.hardware.memory
    fused, unfused = (_with_fusion(spec, inter_stage=is_on) for is_on in (True, False))
    workers = options.workers or Layout.of(spec).devices
    chosen = [layout for whole in layouts_of(workers, spec) for layout in worth_forecasting(whole, fused, forecaster)]
    layouts = dict.fromkeys(layout for layout in [*chosen, Layout.of(spec)] if layout.devices == workers)
    if not layouts:
        raise UserError("--devices: leaves none for a trainer beside spec.workers.generation.tensorParallel")

    def rank(forecast: Forecast) -> tuple[bool, float]:
        return forecast.memory > memory, forecast.prediction.step_seconds

    def at_first_ratio(layout: Layout) -> Forecast:
        forecast = forecaster.forecast(layout.applied_to(fused), FIRST_RATIO)
        if layout.generation and layout.shares_scoring and forecast.memory > _CROWDED * memory:
            return min(forecast, at_first_ratio(layout._replace(shares_scoring=False)), key=rank)
        return forecast

    # Layouts are ranked at one ratio, and only the best and the manifest's are tuned.
    ranked = sorted(map(at_first_ratio, layouts), key=rank)
    tuned = [
        forecaster.forecast(layout.applied_to(fused), None)
        for layout in dict.fromkeys([ranked[0].layout, Layout.of(spec)])
        if layout.devices == workers
    ]
    best = min(tuned, key=rank)
    as_written = next((each for each in tuned if each.layout == Layout.of(spec)), None)
    if not as_written or not spec.fusion.inter_stage or spec.fusion.migration.ratio is not None:
        as_written = forecaster.forecast(spec, spec.fusion.migration.ratio)
    rows = [
        ("recommended", best),
        ("without fusion", forecaster.forecast(best.layout.applied_to(unfused), None)),
        ("as written", as_written),
        *(("", forecast) for forecast in ranked if forecast.layout not in (best.layout, as_written.layout)),
    ]
    print(f"# Simulated, from {basis}.\n#{'':16}{_HEADER}")
    for name, forecast in rows:
        verdict = "  does not fit" * (forecast.memory > memory)
        print(f"# {name:15}{_row(forecast)}  {_parallelism(forecast, spec)}{verdict}")
    if best.memory > memory:
        least = min(forecast.memory for forecast in ranked)
        raise UserError(
            f"no layout fits: a worker has {memory / 1e9:.1f} GB, and needs {least / 1e9:.1f} GB or more. "
            "More devices help trainers only: scoring holds whole models, as does generation without tensorParallel"
        )
    print("# Leave the ratio out, and the run retunes it as lengths drift.")
    migration = spec.fusion.migration.model_copy(update={"ratio": best.ratio})
    advised = _with_fusion(best.layout.applied_to(fused), migration=migration)
    if (ranks := advised.workers.trainer.devices_per_replica) != spec.workers.trainer.devices_per_replica:
        print(
            f"# A trainer pod now has {ranks} rank(s). Its resources are scaled, but not any that a podTemplate gives."
        )
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 120
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(advised.model_dump(mode="json", include={"workers", "fusion"}, exclude_unset=True), sys.stdout)


def _with_fusion(spec: JobSpec, **changes: object) -> JobSpec:
    return spec.model_copy(update={"fusion": spec.fusion.model_copy(update=changes)})


def _forecaster(manifest: Path, overrides: Sequence[str], spec: JobSpec, options: Options) -> tuple[Forecaster, str]:
    rows = read_rows(spec.data)
    sizes = check_models(spec, rows)
    if not options.device:
        run = read_run(options.from_run, spec) if options.from_run else profile(manifest, overrides, spec)
        run.check_models(spec)
        basis = f"the timings and lengths of {len(run.steps)} step(s)"
        return Forecaster(sizes, run.hardware, run.spans, reshaped(run.steps, spec)), basis
    tflops, memory, memory_rate, link_rate = options.device
    hardware = Hardware(tflops * 1e12, memory_rate * 1e9, link_rate * 1e9, memory * 1e9)
    if options.from_run:
        steps, lengths = reshaped(read_run(options.from_run, spec).steps, spec), "a run's lengths"
    else:
        median = options.median_tokens or math.ceil(spec.sampling.max_new_tokens / 4)
        steps, lengths = log_normal(spec, prompt_lengths(rows), median), f"log-normal lengths of median {median}"
    return Forecaster(sizes, hardware, [], steps), f"a device's stated figures and {lengths}"


def _row(forecast: Forecast) -> str:
    (trainer, generation, reward, *_), _, ratio, prediction, memory = forecast
    seconds = f"{prediction.step_seconds:.{2 if prediction.step_seconds < 10 else 1}f}"
    return f"{trainer:7}{generation:11}{reward:7}{ratio:7g}{seconds:>9}{prediction.idle_share:7.0%}{memory / 1e9:13.1f}"


def _parallelism(forecast: Forecast, spec: JobSpec) -> str:
    if forecast.is_fully_sharded:
        return "fully sharded"
    splits = {model: getattr(forecast.layout, model) for model in spec.trained}
    return ", ".join(
        f"{model} {s.tensor}x{s.stages}x{forecast.layout.trainer // s.ranks}" for model, s in splits.items()
    )
