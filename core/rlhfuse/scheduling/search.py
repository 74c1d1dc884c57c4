"""Finds a quick schedule within a memory cap."""

import itertools
import time
from collections.abc import Iterator

import numpy as np

from rlhfuse.errors import UserError
from rlhfuse.scheduling.bound import bound_of, least_memory
from rlhfuse.scheduling.graph import Graph, Ordering
from rlhfuse.scheduling.groups import fused_groups
from rlhfuse.scheduling.problem import Problem, Schedule, Task, is_within
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.starts import FIXED_STARTS, fitting_serial, list_schedules

_STARTS_SHARE = 0.2  # of a short budget, the rest of which annealing puts to better use
_LATENCY_SHARE = 0.9
_RULES_PER_START = 4


def search(problem: Problem, seconds: float, seed: int = 0, *, sweeps: int | None = None) -> Schedule:
    """Valid, within the cap, and no slower than `serial` if that fits. Each stage takes its micro-batches in order.

    With 0 `seconds` it is the best of a few list schedules, and numba is not imported. `sweeps` limits each phase of
    the annealing by count, which gives the same result on every run if the time suffices.
    """
    deadline = time.monotonic() + seconds
    check_cap(problem)
    groups = fused_groups(problem)
    graphs = [Graph.of(group.problem) for group in groups]
    goal = max((bound_of(graph, in_order=True) for graph in graphs), default=0.0) if seconds else 0.0
    tasks: list[Task] = []
    for index, (group, graph) in enumerate(zip(groups, graphs, strict=True)):
        share = len(graph.tasks) / sum(len(later.tasks) for later in graphs[index:])
        own_seconds = share * (deadline - time.monotonic()) if seconds else None
        ordering = _search_group(graph, goal, own_seconds, sweeps, np.random.default_rng(seed))
        tasks += group.repeat(graph.tasks[task] for task in ordering.order)
    return replay(problem, tasks)


def check_cap(problem: Problem) -> None:
    if not is_within(least := least_memory(problem), problem.max_memory):
        raise UserError(
            f"no schedule fits in {problem.max_memory:.12g} of memory: the least that one needs is {least:.12g}"
        )


def _search_group(
    graph: Graph, goal: float, seconds: float | None, sweeps: int | None, random: np.random.Generator
) -> Ordering:
    began = time.monotonic()
    best = fitting_serial(graph)
    listed = list_schedules(graph, random)
    for found in itertools.islice(listed, FIXED_STARTS):
        best = min(best, found or best)
        if seconds is not None and time.monotonic() > began + _STARTS_SHARE * seconds:
            break
    if seconds is None or time.monotonic() > began + seconds:
        return best

    from rlhfuse.scheduling.annealing import Annealer

    annealer = Annealer(graph, best, goal, random)
    starts = (min(filter(None, itertools.islice(listed, _RULES_PER_START)), default=best) for _ in itertools.count())
    _run(annealer.shorten(starts), began + _LATENCY_SHARE * seconds, sweeps)
    _run(annealer.shrink(), began + seconds, sweeps)
    return annealer.best


def _run(phase: Iterator[None], deadline: float, sweeps: int | None) -> None:
    for _ in itertools.islice(phase, sweeps):
        if time.monotonic() > deadline:
            break
