"""What the reward service needs from a kind of reward."""

from collections.abc import Sequence
from typing import Protocol

from rlhfuse.reward_function import Completion
from rlhfuse_services.samples import Score


class RewardSource(Protocol):
    def score(self, groups: Sequence[Sequence[Completion]]) -> list[Score]:
        """One score for each completion, group after group. A completion that cannot be scored fails alone."""
