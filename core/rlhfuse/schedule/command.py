"""Searches a schedule, writes and draws it, and prints how it compares."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rlhfuse.errors import UserError
from rlhfuse.schedule.drawing import drawing
from rlhfuse.schedule.formats import read_problem, schedule_text
from rlhfuse.scheduling.bound import lower_bound
from rlhfuse.scheduling.problem import Problem, Schedule, is_within
from rlhfuse.scheduling.search import check_cap, search
from rlhfuse.scheduling.serial import serial
from rlhfuse.scheduling.starts import larger_first

_MOST_SECONDS = 1_000_000


class Options(NamedTuple):
    output: Path
    svg: Path | None
    seconds: float
    max_memory: float
    splits_backward: bool
    seed: int


def write_schedule(path: Path, options: Options) -> None:
    began = time.monotonic()
    _check_numbers(options)
    file = read_problem(path)
    problem = file.problem(splits_backward=options.splits_backward, max_memory=options.max_memory)
    try:
        check_cap(problem)
    except UserError as error:
        raise UserError(f"--max-memory: {error}") from None
    _check_writable("--output", options.output, {"the problem file": path})
    svg = options.svg or _beside(options.output)
    if svg:
        _check_writable("--svg", svg, {"the problem file": path, "--output": options.output})

    schedules = {"serial": serial(problem), "greedy": larger_first(problem)}
    bound = lower_bound(problem)
    # Writing and drawing take about as long as the work so far.
    left = options.seconds - 2 * (time.monotonic() - began)
    schedules["found"] = found = search(problem, options.seconds and max(left, 1e-9), options.seed)

    with _writing("--output", options.output):
        options.output.write_text(schedule_text(problem, found))
    if svg:
        with _writing("--svg", svg):
            svg.write_text(drawing(problem, {name: schedules[name] for name in ("serial", "found")}))
    factors = ", ".join(f"K{number} = {factor}" for number, factor in enumerate(file.fusion_factors(), 1))
    print(f"devices: {problem.devices}; pipelines in a fused group: {factors}\n")
    print(*_table(problem, schedules, bound), sep="\n")
    print(f"\nwrote {options.output}{f' and {svg}' if svg else ''} after {time.monotonic() - began:.1f} s")


def _check_numbers(options: Options) -> None:
    if not 0 <= options.seconds <= _MOST_SECONDS:
        raise UserError(f"--seconds: should be from 0 to {_MOST_SECONDS:,} (got {options.seconds:g})")
    if math.isnan(options.max_memory):
        raise UserError("--max-memory: should be a number (got nan)")
    if options.seed < 0:
        raise UserError(f"--seed: should not be negative (got {options.seed})")


def _beside(output: Path) -> Path | None:
    """None beside a device or a pipe, such as /dev/stdout."""
    if output.is_relative_to("/dev") and not output.is_relative_to("/dev/shm"):
        return None
    return output.with_suffix(".svg.svg" if output.suffix == ".svg" else ".svg")


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{option}: cannot write {path}: {error.strerror}") from None


def _check_writable(option: str, path: Path, others: Mapping[str, Path]) -> None:
    """Changes nothing, so that an interrupted search leaves an older result as it was."""
    with _writing(option, path):
        target, exists = Path(os.path.realpath(path)), path.exists()
        for name, other in others.items():
            if str(target) == os.path.realpath(other) or (exists and other.exists() and path.samefile(other)):
                raise UserError(f"{option}: {path} would overwrite {name}")
        if not path.is_fifo():  # closing one would end its reader's input
            path.open("a").close()
        if not exists:
            target.unlink()


def _table(problem: Problem, schedules: Mapping[str, Schedule], bound: float) -> Iterator[str]:
    makespans = [*(schedule.makespan for schedule in schedules.values()), bound]
    peaks = [schedule.peak_memory for schedule in schedules.values()]
    marks = ["" if is_within(peak, problem.max_memory) else "*" for peak in peaks]
    rows = {
        "": [*schedules, "bound"],
        "makespan": [f"{makespan:g}" for makespan in makespans],
        "speed-up": [f"{makespans[0] / makespan if makespan else 1:.3f}x" for makespan in makespans],
        "peak memory": [f"{mark}{peak:g}" for mark, peak in zip(marks, peaks, strict=True)],
    }
    yield from (f"{name:12}" + "".join(f"{cell:>13}" for cell in cells) for name, cells in rows.items())
    if any(marks):
        yield "* over --max-memory"
