"""Holds a schedule in the arrays that a sweep changes."""

import math
from collections.abc import Sequence

import numpy as np

from rlhfuse.scheduling.graph import NONE, Graph
from rlhfuse.scheduling.sweeps import Floats, Heat, State, Tasks, sweep

_FROZEN = Heat(0.0, 0.0, math.inf, 0.0, 0.0, math.inf, 0.0, first=0, last=-1)
_SPARE_DRAWS = 1 << 14


class Walk:
    def __init__(self, graph: Graph, random: np.random.Generator) -> None:
        self._tasks, self._random = _tasks_of(graph), random
        count = len(graph.tasks)
        self._task_of, self._lane_of = np.array([(t, lane) for t in range(count) for lane in graph.lanes[t]]).T
        lanes = np.sort(self._lane_of)
        self._slots = np.arange(len(lanes)) + 2 * lanes + 2
        self._fronts = np.searchsorted(lanes, range(graph.lane_count)) + 2 * np.arange(graph.lane_count) + 2
        self._state = State(
            queues=np.full(len(lanes) + 2 * graph.lane_count + 2, count, dtype=np.uint32),
            fronts=self._fronts.astype(np.int64),
            paths=np.zeros((2, count + 1)),
            order=np.zeros(count, dtype=np.uint32),
            by_lane=np.zeros((3, graph.lane_count)),
        )
        # Each sweep reads these from another offset, since fresh ones would take a fifth of its time.
        self._draws = random.exponential(size=count + _SPARE_DRAWS)
        self._side = 0

    @property
    def order(self) -> list[int]:
        order: list[int] = self._state.order.tolist()
        return order

    def start(self, order: Sequence[int]) -> None:
        places = np.argsort(order)
        self._state.queues[self._slots] = self._task_of[np.argsort(self._lane_of * len(order) + places[self._task_of])]
        self._state.fronts[:], self._side = self._fronts, 0
        self.step(_FROZEN, self._draws)

    def step(self, heat: Heat, pulls: Floats) -> tuple[float, float]:
        """One sweep. Returns the makespan and the peak memory."""
        side, self._side = self._side, 1 - self._side
        draws = self._draws[int(self._random.random() * _SPARE_DRAWS) :]
        return sweep(self._tasks, self._state, heat, pulls, draws, side)


def _tasks_of(graph: Graph) -> Tasks:
    none = len(graph.tasks)
    streams = list(range(none + 1))
    links = np.full((2, none + 1, 2), none, dtype=np.uint32)
    delays = np.zeros(links.shape)
    for task, (need, delay, previous) in enumerate(zip(graph.needs, graph.delays, graph.previous, strict=True)):
        if previous != NONE:
            streams[task] = streams[previous]
        if need != NONE:
            slot = int(links[1, need, 0] != none)  # a split B has the next B and its own W
            links[0, task, 0], links[1, need, slot] = need, task
            delays[0, task, 0] = delays[1, need, slot] = delay
    return Tasks(
        costs=np.array([*graph.costs, 0.0]),
        growths=np.array([*graph.growths, 0.0]),
        streams=np.array(streams, dtype=np.uint32),
        lanes=np.array([*((lanes.start, lanes.stop) for lanes in graph.lanes), (0, 0)], dtype=np.uint32),
        links=links,
        delays=delays,
    )
