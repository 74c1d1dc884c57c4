"""Scores by a user's function, so that a sample fails only by its own fault."""

import sys
import threading
from collections.abc import Collection, Sequence
from functools import partial

from rlhfuse.reward_function import Batches, Completion
from rlhfuse.spec.rewards import PythonReward
from rlhfuse_services.reward.function_process import FunctionProcess
from rlhfuse_services.samples import Score


class PythonRewardSource:
    def __init__(self, reward: PythonReward, field: str, columns: Collection[str]) -> None:
        self._field, self._start = field, partial(FunctionProcess, reward, field, columns)
        self._process = self._start()
        self.is_async: bool = self._process.is_async
        self._turn, self._overlapping = threading.Condition(), 0

    def score(self, groups: Batches) -> list[Score]:
        """A batch is always one group, so that what a function sees does not depend on the layout."""
        batches = [[one] for group in groups for one in group] if self._process.is_per_sample else groups
        if self.is_async and not isinstance(outcome := self._call_beside_others(batches), str):
            return [Score(value) for value in outcome]
        with self._turn:  # alone, as another call's crash or hang would fail this one too
            self._turn.wait_for(lambda: not self._overlapping)
            self._restart_if_lost()
            return [score for batch in batches for score in self._score_batch(batch)]

    def close(self) -> None:
        self._process.close()

    def _call_beside_others(self, batches: Batches) -> Sequence[float | None] | str:
        with self._turn:
            self._overlapping += 1
        try:
            return self._process.call(batches)
        finally:
            with self._turn:
                self._overlapping -= 1
                self._turn.notify_all()

    def _score_batch(self, batch: Sequence[Completion]) -> list[Score]:
        outcome = self._process.call([batch])
        self._restart_if_lost()
        if not isinstance(outcome, str):
            return [Score(value) for value in outcome]
        if len(batch) == 1:
            return [Score(failure=outcome)]
        return [score for completion in batch for score in self._score_batch([completion])]

    def _restart_if_lost(self) -> None:
        if loss := self._process.loss:
            print(f"{self._field}.function: {loss}; starting it again", file=sys.stderr)  # the step may take long yet
            self._process.close()
            self._process = self._start()
