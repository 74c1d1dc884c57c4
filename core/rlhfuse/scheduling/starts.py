"""Schedules to anneal from. None of this needs numba."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rlhfuse.scheduling.graph import Graph, Ordering
from rlhfuse.scheduling.greedy import LARGER_FIRST, STARTING_RULES, ListScheduler
from rlhfuse.scheduling.merging import Merged
from rlhfuse.scheduling.problem import Problem, Schedule, Task, is_within
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.serial import ONE_F_ONE_B, serial_order

FIXED_STARTS = len(STARTING_RULES) + 1


def fitting_serial(graph: Graph) -> Ordering:
    """1F1B or ZB-H1 without barriers, with fewer micro-batches in flight if the cap demands it."""
    problem, period = graph.problem, ONE_F_ONE_B
    one_at_a_time = 2 * max(len(pipeline.devices) for pipeline in problem.pipelines)
    while True:
        ordering = graph.timed(serial_order(problem, period))
        if is_within(ordering.peak_memory, problem.max_memory) or period >= one_at_a_time:
            break
        period += period // 2
    if problem.splits_backward:
        deferred = graph.timed(serial_order(problem, period, defers_weights=True))
        if is_within(deferred.peak_memory, problem.max_memory):
            return min(ordering, deferred)
    return ordering


def larger_first(problem: Problem) -> Schedule:
    """The paper's greedy schedule, whatever its memory: on merged stages, the larger model goes whenever it can."""
    return replay(problem, larger_first_order(Graph.of(problem)))


def larger_first_order(graph: Graph) -> list[Task]:
    merged = Merged.of(graph.problem)
    coarse = Graph.of(merged.problem) if merged else graph
    ordering = ListScheduler(coarse, math.inf).run(LARGER_FIRST)
    assert ordering is not None  # only a cap can block every task
    tasks = [coarse.tasks[task] for task in ordering.order]
    return list(merged.expand(tasks)) if merged else tasks


def list_schedules(graph: Graph, random: np.random.Generator) -> Iterator[Ordering | None]:
    """The `FIXED_STARTS`, and then one for each rule that tuning tries. None stands for one that does not fit."""
    cap = graph.problem.max_memory
    tuned = ListScheduler(graph, cap).tuned(random)
    yield from itertools.islice(tuned, len(STARTING_RULES))
    papers = graph.timed(larger_first_order(graph))
    yield papers if is_within(papers.peak_memory, cap) else None
    yield from tuned
