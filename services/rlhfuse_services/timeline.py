"""What a worker has done and when, kept until the coordinator takes it at the end of a step."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rlhfuse.planning.work import Activity, Span, Work

_MOST_DECODE_STEPS = 64


class Timeline:
    def __init__(self, wait_for_device: Callable[[], None]) -> None:
        self._wait_for_device = wait_for_device
        self._spans: list[Span] = []
        self._lock = threading.Lock()

    @contextmanager
    def recording(self, activity: Activity, work: Work, is_wanted: bool = True) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if is_wanted:
            self.add(activity, began, work)

    def add(self, activity: Activity, began: float, work: Work) -> None:
        """It ends now, or when a GPU has run what it was given."""
        if activity.uses_device:
            self._wait_for_device()
        with self._lock:
            if activity is Activity.DECODE and self._spans and _continues(last := self._spans[-1], began, work):
                began, work = last.start, Work.total([self._spans.pop().work, work])
            self._spans.append(Span("", activity, began, time.perf_counter() - began, work))

    def take(self) -> list[Span]:
        with self._lock:
            spans, self._spans = self._spans, []
        return spans


def _continues(last: Span, began: float, step: Work) -> bool:
    """Decode steps of one batch size, with no pause as long as a step between them, are one span."""
    if last.activity is not Activity.DECODE or last.work.calls >= _MOST_DECODE_STEPS:
        return False
    pause = began - last.start - last.seconds
    is_same_batch = last.work.units * step.calls == step.units * last.work.calls
    return is_same_batch and pause < last.seconds / last.work.calls
