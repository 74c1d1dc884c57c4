"""What no schedule can beat."""

import heapq
import math

from rlhfuse.scheduling.graph import Graph
from rlhfuse.scheduling.problem import Problem


def lower_bound(problem: Problem) -> float:
    """On the makespan, whatever the memory and the order of the micro-batches."""
    return bound_of(Graph.of(problem), in_order=False)


def bound_of(graph: Graph, *, in_order: bool) -> float:
    """The worst device's finish, if it could interrupt its tasks and never waited for another busy device."""
    by_lane: list[list[tuple[float, float, float]]] = [[] for _ in range(graph.lane_count)]
    heads, tails = graph.heads(in_order=in_order), graph.tails(in_order=in_order)
    for lanes, head, cost, tail in zip(graph.lanes, heads, graph.costs, tails, strict=True):
        for lane in lanes:
            by_lane[lane].append((head, cost, tail))
    return max(map(_preemptive_finish, by_lane), default=0.0)


def _preemptive_finish(tasks: list[tuple[float, float, float]]) -> float:
    """Jackson's rule, which is optimal: always work on the released task with the longest tail."""
    released: list[tuple[float, float]] = []
    now = finish = 0.0
    for head, cost, tail in [*sorted(tasks), (math.inf, 0.0, 0.0)]:
        while released:
            negated_tail, left = heapq.heappop(released)
            if now + left > head:
                heapq.heappush(released, (negated_tail, now + left - head))
                break
            now += left
            finish = max(finish, now - negated_tail)
        now = head
        heapq.heappush(released, (-tail, cost))
    return finish


def least_memory(problem: Problem) -> float:
    """A micro-batch is held on all its stages when it turns back, and one at a time is enough."""
    least = 0.0
    for pipeline in problem.pipelines:
        held: dict[int, list[int]] = {}
        for stage, devices in enumerate(pipeline.devices):
            for device in devices:
                held.setdefault(device, []).append(stage)
        for stages in {tuple(stages) for stages in held.values()} if len(pipeline.forward) else ():
            least = max(least, float(pipeline.activation[:, stages].sum(axis=1).max()))
    return least
