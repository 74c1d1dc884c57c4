"""A problem's tasks by number, in the flat lists that the searches work on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rlhfuse.scheduling.problem import Problem, Task
from rlhfuse.scheduling.replay import demands_of, need_of, tasks_of

NONE = -1


class Ordering(NamedTuple):
    makespan: float
    peak_memory: float
    order: list[int]


@dataclass(frozen=True)
class Graph:
    """A task's number is higher than those of its `need` and its `previous`."""

    problem: Problem
    tasks: list[Task]
    numbers: dict[Task, int]
    costs: list[float]
    growths: list[float]
    needs: list[int]
    delays: list[float]
    previous: list[int]
    """The same pass on the same stage, one micro-batch earlier."""
    lanes: list[range]
    """Those that each task takes. A lane is a run of devices that no stage divides."""
    lane_count: int

    @classmethod
    def of(cls, problem: Problem) -> "Graph":
        tasks = list(tasks_of(problem))
        numbers = {task: number for number, task in enumerate(tasks)}
        stages = {devices for pipeline in problem.pipelines for devices in pipeline.devices}
        edges = sorted({0} | {edge for devices in stages for edge in (devices.start, devices.stop)})
        lane_at = {edge: lane for lane, edge in enumerate(edges)}
        lanes = {devices: range(lane_at[devices.start], lane_at[devices.stop]) for devices in stages}
        demands, needs = [demands_of(problem, task) for task in tasks], [need_of(problem, task) for task in tasks]
        if not all(
            0 <= cost < math.inf and 0 <= delay < math.inf for (cost, _), (_, delay) in zip(demands, needs, strict=True)
        ):
            raise ValueError("costs and delays must be finite, and not negative")  # compiled code relies on it
        per_microbatch = [len(pipeline.devices) * (2 + problem.splits_backward) for pipeline in problem.pipelines]
        return cls(
            problem,
            tasks,
            numbers,
            costs=[cost for cost, _ in demands],
            growths=[growth for _, growth in demands],
            needs=[numbers[need] if need else NONE for need, _ in needs],
            delays=[delay for _, delay in needs],
            previous=[n - per_microbatch[task.pipeline] if task.microbatch else NONE for n, task in enumerate(tasks)],
            lanes=[lanes[problem.pipelines[task.pipeline].devices[task.stage]] for task in tasks],
            lane_count=len(edges) - 1,
        )

    def heads(self, *, in_order: bool) -> list[float]:
        """The least time before each task starts; `in_order` if a stage takes its micro-batches in order."""
        heads: list[float] = []
        for need, delay, previous in zip(self.needs, self.delays, self.previous, strict=True):
            head = heads[need] + self.costs[need] + delay if need != NONE else 0.0
            heads.append(max(head, heads[previous] + self.costs[previous]) if in_order and previous != NONE else head)
        return heads

    def tails(self, *, in_order: bool) -> list[float]:
        """The least time after each task ends."""
        tails = [0.0] * len(self.tasks)
        for task in reversed(range(len(tails))):
            rest = self.costs[task] + tails[task]
            if (need := self.needs[task]) != NONE:
                tails[need] = max(tails[need], self.delays[task] + rest)
            if in_order and (previous := self.previous[task]) != NONE:
                tails[previous] = max(tails[previous], rest)
        return tails

    def timed(self, tasks: Iterable[Task]) -> Ordering:
        """As `replay`, for an order that is known to be valid."""
        order = [self.numbers[task] for task in tasks]
        ends = [0.0] * (len(order) + 1)  # the last is that of NONE
        clocks, memory, peak = [0.0] * self.lane_count, [0.0] * self.lane_count, 0.0
        for task in order:
            lanes = self.lanes[task]
            start = max(ends[self.needs[task]] + self.delays[task], *clocks[lanes.start : lanes.stop])
            ends[task] = start + self.costs[task]
            for lane in lanes:
                clocks[lane] = ends[task]
                memory[lane] += self.growths[task]
                peak = max(peak, memory[lane])
        return Ordering(max(ends), peak, order)
