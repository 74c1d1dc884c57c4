"""List scheduling: a free device takes the most urgent task that is ready and fits."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlhfuse.scheduling.graph import NONE, Graph, Ordering
from rlhfuse.scheduling.problem import TOLERANCE, Op


class Rule(NamedTuple):
    """The weights of a task's urgency, and limits on the micro-batches in flight."""

    path: float = 0.0
    """Of the time that the task's own micro-batch needs after it."""
    backlog: float = 0.0
    """Of the share of its pipeline's micro-batches that are still to come."""
    larger: float = 0.0
    """Of belonging to the model with the longest path."""
    forward: float = 0.0
    weights: float = -100.0
    larger_depth: float = 1.0
    """What a stage of that model may hold, as a multiple of what it holds in 1F1B."""
    smaller_depth: float = 1.0
    patience: float = 0.0
    """The idle time, in mean task lengths, that a unit of urgency is worth."""


LARGER_FIRST = Rule(larger=2, forward=-1, larger_depth=math.inf, smaller_depth=math.inf)
# Of 400 random rules, these did best together on generated problems.
STARTING_RULES = (
    Rule(path=2, backlog=2, forward=1, larger_depth=2, smaller_depth=1.5),
    Rule(path=1, backlog=1, larger=1, forward=1, larger_depth=2, smaller_depth=math.inf, patience=0.5),
    Rule(path=2, larger_depth=2, smaller_depth=2, patience=0.25),
    Rule(path=1, backlog=2, forward=1, larger_depth=math.inf),
    Rule(path=2, backlog=2, larger=1, smaller_depth=1.5, patience=1),
)


class ListScheduler:
    def __init__(self, graph: Graph, max_memory: float) -> None:
        self._graph, self._cap = graph, max_memory * (1 + TOLERANCE)
        pipelines = graph.problem.pipelines
        self._followers: list[list[int]] = [[] for _ in graph.tasks]
        for task, leaders in enumerate(zip(graph.needs, graph.previous, strict=True)):
            for leader in leaders:
                if leader != NONE:
                    self._followers[leader].append(task)
        self._leaders = [(a != NONE) + (b != NONE) for a, b in zip(graph.needs, graph.previous, strict=True)]

        index, microbatch, stage = np.array([task[:3] for task in graph.tasks], dtype=int).reshape(-1, 3).T
        depths = np.array([len(pipeline.devices) for pipeline in pipelines], dtype=int)
        counts = np.array([len(pipeline.forward) for pipeline in pipelines], dtype=int)
        models = np.array([pipeline.model for pipeline in pipelines], dtype=int)[index]
        paths = np.array(graph.tails(in_order=False)) + graph.costs
        self._is_forward = [task.op == Op.FORWARD for task in graph.tasks]
        self._is_last = [
            task.op == (Op.WEIGHTS if graph.problem.splits_backward else Op.BACKWARD) for task in graph.tasks
        ]
        self._is_backward = [task.op == Op.BACKWARD for task in graph.tasks]
        self._is_larger = models == models[np.argmax(graph.tails(in_order=True))] if graph.tasks else models
        self._features = np.array(
            [
                paths / (paths.max(initial=0) or 1),
                1 - microbatch / counts[index],
                self._is_larger,
                self._is_forward,
                [task.op == Op.WEIGHTS for task in graph.tasks],
            ]
        )
        self._stages_left = depths[index] - stage
        self._stages: list[int] = (depths.cumsum()[index] - self._stages_left).tolist()
        self._mean_cost = sum(graph.costs) / max(len(graph.costs), 1) or 1.0

        # Pipelines that fill each other's devices would deadlock, so each stage keeps room for one micro-batch.
        self._rooms = [0.0] * int(depths.sum())
        for task, own in enumerate(self._stages):
            self._rooms[own] = max(self._rooms[own], graph.growths[task])
        self._all_rooms = [0.0] * graph.lane_count
        for own, lanes in dict(zip(self._stages, graph.lanes, strict=True)).items():
            for lane in lanes:
                self._all_rooms[lane] += self._rooms[own]

    def run(self, rule: Rule) -> Ordering | None:
        """None if the cap has no room for a micro-batch of every pipeline at once, and the rule deadlocks."""
        graph, stages, rooms, cap = self._graph, self._stages, self._rooms, self._cap
        needs, delays, costs, growths, lanes_of = graph.needs, graph.delays, graph.costs, graph.growths, graph.lanes
        ranks = -np.array(rule[: len(self._features)]) @ self._features
        handicaps = (ranks.clip(max=2) * rule.patience * self._mean_cost).tolist()
        limits = (np.where(self._is_larger, rule.larger_depth, rule.smaller_depth) * self._stages_left).tolist()
        ranks = ranks.tolist()

        leaders, ends = self._leaders.copy(), [0.0] * (len(costs) + 1)
        clocks, memory, reserved = [0.0] * graph.lane_count, [0.0] * graph.lane_count, self._all_rooms.copy()
        in_flight, held = [0] * len(rooms), [0] * len(rooms)
        blocked: list[list[tuple[float, float, int]]] = [[] for _ in clocks]
        queue = sorted((handicaps[task], ranks[task], task) for task, count in enumerate(leaders) if not count)
        order, peak = [], 0.0
        while queue:
            key, rank, task = entry = heapq.heappop(queue)
            lanes, stage, growth = lanes_of[task], stages[task], growths[task]
            start = max(ends[needs[task]] + delays[task], *clocks[lanes.start : lanes.stop])
            if start + handicaps[task] > key:
                heapq.heappush(queue, (start + handicaps[task], rank, task))
                continue
            if self._is_forward[task]:
                is_deep = in_flight[stage] >= max(limits[task], 1)
                full = [
                    lane
                    for lane in lanes
                    if is_deep or memory[lane] + growth + (reserved[lane] if held[stage] else 0) > cap
                ]
                if full:
                    blocked[full[0]].append(entry)
                    continue
            change = self._is_forward[task] - self._is_last[task]
            room = rooms[stage] * ((held[stage] + change == 0) - (held[stage] == 0))
            held[stage] += change
            in_flight[stage] += self._is_forward[task] - self._is_backward[task]
            ends[task] = end = start + costs[task]
            order.append(task)
            for lane in lanes:
                clocks[lane] = end
                reserved[lane] += room
                memory[lane] += growth
                peak = max(peak, memory[lane])
                while blocked[lane] and not self._is_forward[task]:
                    heapq.heappush(queue, blocked[lane].pop())
            for follower in self._followers[task]:
                leaders[follower] -= 1
                if not leaders[follower]:
                    heapq.heappush(queue, (end + handicaps[follower], ranks[follower], follower))
        return Ordering(max(ends), peak, order) if len(order) == len(costs) else None

    def tuned(self, random: np.random.Generator) -> Iterator[Ordering | None]:
        """The starting rules' results, and then without end those of random changes to the best rule so far."""
        best, least = STARTING_RULES[0], math.inf
        untried = list(STARTING_RULES)
        while True:
            rule = untried.pop(0) if untried else _varied(best, random)
            ordering = self.run(rule)
            if ordering and ordering.makespan <= least:
                best, least = rule, ordering.makespan
            yield ordering


def _varied(rule: Rule, random: np.random.Generator) -> Rule:
    step = Rule(*(random.normal(size=len(rule)) * (random.random(len(rule)) < 0.4)).tolist())
    return Rule(
        path=rule.path + step.path,
        backlog=rule.backlog + step.backlog,
        larger=rule.larger + step.larger / 2,
        forward=rule.forward + step.forward / 2,
        larger_depth=min(rule.larger_depth, 4) * math.exp(step.larger_depth / 3),
        smaller_depth=min(rule.smaller_depth, 4) * math.exp(step.smaller_depth / 3),
        patience=max(0.0, rule.patience + step.patience / 2),
    )
