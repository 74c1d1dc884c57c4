"""Simulated annealing: for latency, and then for peak memory with latency held.

Temperatures follow the count of sweeps, never the clock, so a longer search only continues a shorter one.
"""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from rlhfuse.scheduling.graph import Graph, Ordering
from rlhfuse.scheduling.problem import TOLERANCE, Op, is_within
from rlhfuse.scheduling.sweeps import Heat
from rlhfuse.scheduling.walk import Walk

_HOT, _COLD = 1.0, 0.1  # temperatures are in mean task lengths
_QUENCHES = ((0.2, 8), (0.4, 32), (0.6, 128), (0.6, 512))  # temperature and sweeps; short budgets end among these
_START_PULLS = (0.0, 1.0, 3.0)
_SWEEPS = 128  # of the shortest attempt's first cooling
_SETBACK = 0.2  # how much slower a reheated schedule may typically be, and still be carried on with
_PATIENCE = 200  # reheats that may fail in a row in the shortest attempt
_MEMORY_PATIENCE = 100
_OPS = {op: index for index, op in enumerate(Op)}


class _Reheats(NamedTuple):
    """Each reheat draws its temperature, pull and window from these."""

    temperatures: tuple[float, ...]
    pulls: tuple[float, ...]
    windows: tuple[float, ...]
    """The share of the schedule that is heated."""
    sweeps: int


# Under a tight cap only a hard shake changes which model holds the memory, and a narrow one spares the rest.
_FOR_LATENCY = _Reheats((3.0, 10.0, 30.0), (1.0, 3.0, 8.0), (0.1, 0.2, 0.4), 48)
_FOR_MEMORY = _Reheats((0.2, 0.5, 1.0, 3.0), (0.0, 0.3, 1.0), (0.15, 0.3, 1.0), 48)


class Annealer:
    """Its generators yield after each sweep, so that the caller can stop at any time and take `best`."""

    def __init__(self, graph: Graph, start: Ordering, goal: float, random: np.random.Generator) -> None:
        self.best = start
        self._goal, self._random, self._walk = goal, random, Walk(graph, random)
        self._cap = graph.problem.max_memory * (1 + TOLERANCE / 2)  # the other half is for the sums' rounding
        self._count = len(graph.tasks)
        self._unit, self._memory_unit = sum(graph.costs) / self._count or 1.0, max(graph.growths) or 1.0
        self._pipelines = np.array([task.pipeline for task in graph.tasks])
        self._ops = np.array([_OPS[task.op] for task in graph.tasks])
        self._pulls = np.zeros(self._count)

    def shorten(self, starts: Iterator[Ordering]) -> Iterator[None]:
        """Ends at the goal. Each attempt cools a new start, and then reheats parts of it until that stops helping."""
        for temperature, sweeps in _QUENCHES:
            yield from self._cool(self.best, self._heat(temperature, pull=0.0, window=1.0), sweeps)
        for length in _luby():
            if self._is_at_goal():
                return
            heat = self._heat(_HOT, self._pick(_START_PULLS), window=1.0)
            current = yield from self._cool(next(starts), heat, _SWEEPS * length)
            least, failures = current.makespan, 0
            while failures < _PATIENCE * length and not self._is_at_goal():
                found = yield from self._cool(current, self._reheat(_FOR_LATENCY), _FOR_LATENCY.sweeps)
                if is_within(found.makespan, current.makespan + _SETBACK * self._unit * self._random.exponential()):
                    current = found
                least, failures = (least, failures + 1) if is_within(least, found.makespan) else (found.makespan, 0)

    def shrink(self) -> Iterator[None]:
        """Ends when the peak has stopped falling."""
        self._goal = max(self._goal, self.best.makespan)
        current, failures = self.best, 0
        while failures < _MEMORY_PATIENCE:
            peak = self.best.peak_memory
            heat = self._reheat(_FOR_MEMORY)._replace(
                time_limit=self._pick((self._goal * (1 + TOLERANCE / 2), math.inf)),
                memory_target=peak - self._pick((0.5, 1.0, 2.0, 4.0)) * self._memory_unit,
                memory_weight=self._pick((1.0, 3.0, 10.0)) / self._memory_unit,
                memory_limit=min(self._cap, peak * (1 + TOLERANCE / 2)),
            )
            found = yield from self._cool(current, heat, _FOR_MEMORY.sweeps)
            if not self._beats(current.makespan, current.peak_memory, found):
                current = found
            failures = failures + 1 if is_within(peak, self.best.peak_memory) else 0

    def _is_at_goal(self) -> bool:
        return is_within(self.best.makespan, self._goal)

    def _pick(self, choices: tuple[float, ...]) -> float:
        return choices[int(self._random.random() * len(choices))]

    def _reheat(self, choices: _Reheats) -> Heat:
        return self._heat(self._pick(choices.temperatures), self._pick(choices.pulls), self._pick(choices.windows))

    def _heat(self, temperature: float, pull: float, window: float) -> Heat:
        """Over a random part of the schedule, with each pipeline's passes drawn a random way.

        Single swaps would hardly ever shift a micro-batch on all its stages at once, and the pull does.
        """
        by_pipeline = self._random.normal(size=(self._pipelines[-1] + 1, 1))
        self._pulls = (by_pipeline + self._random.normal(size=(len(by_pipeline), 3)) / 2)[self._pipelines, self._ops]
        size = max(int(window * self._count), min(self._count, 16))
        first = min(max(int(self._random.random() * self._count) - size // 2, 0), self._count - size)
        weight = 1 / (temperature * self._unit)
        return Heat(self._goal, weight, math.inf, 0.0, 0.0, self._cap, pull, first, first + size)

    def _cool(self, start: Ordering, heat: Heat, sweeps: int) -> Generator[None, None, Ordering]:
        """Returns the best of the second half, as the first has hardly left the start."""
        self._walk.start(start.order)
        found = Ordering(math.inf, math.inf, start.order)
        cooling = 1 / (_COLD * self._unit * heat.time_weight)
        for index in range(sweeps):
            progress = index / sweeps
            if index % 2 == 0:
                now = heat._replace(
                    time_weight=heat.time_weight * cooling**progress,
                    pull_weight=heat.pull_weight * max(0.0, 1 - 1.5 * progress),
                )
                if progress > 0.7:  # the rest adapts to what changed in the window
                    now = now._replace(first=0, last=self._count)
            makespan, peak = self._walk.step(now, self._pulls)
            if self._beats(makespan, peak, self.best):
                self.best = Ordering(makespan, peak, self._walk.order)
            if progress >= 0.5 and self._beats(makespan, peak, found):
                found = Ordering(makespan, peak, self._walk.order)
            yield
        return found

    def _beats(self, makespan: float, peak: float, other: Ordering) -> bool:
        """Memory decides between two that reach the goal, or are as quick as each other."""
        mine, theirs = max(makespan, self._goal), max(other.makespan, self._goal)
        if not is_within(theirs, mine):
            return True
        return is_within(mine, theirs) and not is_within(other.peak_memory, peak)


def _luby() -> Iterator[int]:
    """1, 1, 2, 1, 1, 2, 4, ...: equal time for attempts of each length, as which suits a problem is not known."""
    count, length = 1, 1
    while True:
        yield length
        count, length = (count + 1, 1) if count & -count == length else (count, 2 * length)
