"""Schedules to anneal from. None of this needs numba."""

from collections.abc import Iterator

import numpy as np

from rlhfuse.scheduling.graph import Graph, Ordering
from rlhfuse.scheduling.greedy import ListScheduler
from rlhfuse.scheduling.merging import Merged
from rlhfuse.scheduling.problem import is_within
from rlhfuse.scheduling.serial import ONE_F_ONE_B, serial_order


def fitting_serial(graph: Graph) -> Ordering:
    """1F1B without barriers, with fewer micro-batches in flight if the cap demands it."""
    problem, period = graph.problem, ONE_F_ONE_B
    one_at_a_time = 2 * max(len(pipeline.devices) for pipeline in problem.pipelines)
    while True:
        ordering = graph.timed(serial_order(problem, period))
        if is_within(ordering.peak_memory, problem.max_memory) or period >= one_at_a_time:
            return ordering
        period += period // 2


def list_schedules(graph: Graph, random: np.random.Generator) -> Iterator[Ordering | None]:
    """One for each rule that tuning tries, on the real stages or the merged ones; None where it does not fit."""
    cap = graph.problem.max_memory
    direct = ListScheduler(graph, cap).tuned(random)
    if not (merged := Merged.of(graph.problem)):
        yield from direct
        return
    coarse = Graph.of(merged.problem)
    for own, found in zip(direct, ListScheduler(coarse, cap).tuned(random), strict=True):
        expanded = found and graph.timed(merged.expand(coarse.tasks[task] for task in found.order))
        yield min((one for one in (own, expanded) if one and is_within(one.peak_memory, cap)), default=None)
