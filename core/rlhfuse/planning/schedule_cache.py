"""Keeps schedules between updates, and searches again only where the kept one has become worse."""

import threading
from typing import NamedTuple

from rlhfuse.scheduling.bound import lower_bound
from rlhfuse.scheduling.problem import Problem, Schedule, is_within
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.search import search

_SHARE_OF_UPDATE = 0.01
_LEAST_SECONDS, _MOST_SECONDS = 0.2, 2.0  # a shorter search does not beat its own start
_TOLERANCE = 1.01
_MOST_KEPT = 256


class _Kept(NamedTuple):
    schedule: Schedule
    above_bound: float


class ScheduleCache:
    def __init__(self, problems_per_update: int) -> None:
        self._share = _SHARE_OF_UPDATE / problems_per_update
        self._compiling: threading.Thread | None = None
        self._kept: dict[tuple[int, ...], _Kept] = {}

    def __call__(self, problem: Problem) -> Schedule:
        """An order is valid for any costs, so schedules are kept by their pipelines' numbers of micro-batches."""
        bound = lower_bound(problem)
        seconds = min(_MOST_SECONDS, self._share * bound)
        anneals = seconds >= _LEAST_SECONDS and self._is_compiled(problem)
        key, candidates = (anneals, *(len(pipeline.forward) for pipeline in problem.pipelines)), []
        if kept := self._kept.pop(key, None):
            again = replay(problem, kept.schedule.tasks)
            if is_within(again.peak_memory, problem.max_memory):
                if again.makespan <= _TOLERANCE * kept.above_bound * bound:
                    self._kept[key] = kept
                    return again
                candidates.append(again)
        best = min([search(problem, seconds * anneals), *candidates], key=lambda schedule: schedule.makespan)
        self._kept[key] = _Kept(best, best.makespan / bound if bound else 1)
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return best

    def _is_compiled(self, problem: Problem) -> bool:
        """No update waits for the annealer's compilation: a first short search brings it about, beside the run."""
        if not self._compiling:
            self._compiling = threading.Thread(target=lambda: search(problem, 600, sweeps=1), daemon=True)
            self._compiling.start()
        return not self._compiling.is_alive()
