"""Finds a quick schedule within a memory cap."""

from itertools import islice

import numpy as np

from rlhfuse.errors import UserError
from rlhfuse.scheduling.bound import least_memory
from rlhfuse.scheduling.graph import Graph
from rlhfuse.scheduling.greedy import STARTING_RULES, ListScheduler
from rlhfuse.scheduling.groups import fused_groups
from rlhfuse.scheduling.problem import Problem, Schedule, Task, is_within
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.serial import serial_order


def search(problem: Problem, seconds: float, seed: int = 0) -> Schedule:
    if not is_within(least := least_memory(problem), problem.max_memory):
        raise UserError(f"no schedule fits a memory cap of {problem.max_memory:g}: one micro-batch needs {least:g}")
    tasks: list[Task] = []
    for group in fused_groups(problem):
        graph = Graph.of(group.problem)
        tuned = ListScheduler(graph, problem.max_memory).tuned(np.random.default_rng(seed))
        found = [*islice(tuned, len(STARTING_RULES))]
        found += [graph.timed(serial_order(group.problem, period)) for period in (2, 2 * problem.devices)]
        best = min(one for one in found if one and is_within(one.peak_memory, problem.max_memory))
        tasks += group.repeat(graph.tasks[task] for task in best.order)
    return replay(problem, tasks)
