"""Keeps the costs and the migration ratio in step with the run. It works beside the steps, so none waits for it."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.tuning import FIRST_RATIO, NEVER, quickest_ratio, steps_to_simulate
from rlhfuse.planning.work import Part, Span
from rlhfuse.spec.job import JobSpec

_SHARE_OF_RUN = 0.005


class Tuner:
    def __init__(self, spec: JobSpec, estimate: Costs) -> None:
        estimate = replace(estimate, includes_collectives=True)  # it learns from this very layout
        self._spec, self._estimate, self.costs = spec, estimate, estimate
        given = spec.fusion.migration.ratio if spec.can_migrate else NEVER
        self._chooses_ratio = given is None
        self.ratio = FIRST_RATIO if given is None else given
        self._recent: deque[tuple[Sequence[Span], Sequence[Part]]] = deque(maxlen=steps_to_simulate(spec))
        self._thread = threading.Thread()
        self._next_time = 0.0

    @property
    def has_measured(self) -> bool:
        return self.costs is not self._estimate

    def observe(self, spans: Sequence[Span], groups: Sequence[Part]) -> None:
        if len(self._recent) == 1:  # a first step also pays for fresh memory
            self._recent[0] = [], self._recent[0][1]
        self._recent.append((spans, groups))
        if not self._thread.is_alive() and time.monotonic() >= self._next_time:
            self._thread = threading.Thread(target=self._retune, args=[list(self._recent)], daemon=True)
            self._thread.start()

    def _retune(self, steps: Sequence[tuple[Sequence[Span], Sequence[Part]]]) -> None:
        began = time.thread_time()
        # What these steps did not measure, such as a transfer, keeps its last measurement.
        self.costs = self._estimate.fitted((span for spans, _ in steps for span in spans), otherwise=self.costs)
        if self._chooses_ratio:
            self.ratio, _ = quickest_ratio(self._spec, self.costs, [groups for _, groups in steps])
        self._next_time = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_RUN
