"""What the trainer service needs from a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rlhfuse_services.samples import Group


@dataclass
class LossTotals:
    policy_loss: float = 0.0
    value_loss: float = 0.0
    clipped_tokens: int = 0
    logprob_gap: float = 0.0
    """Largest difference from the sampler. Measured only while the weights are those that sampled."""


class Backend(Protocol):
    def accumulate(self, groups: Sequence[Group]) -> LossTotals:
        """Adds the gradient of the samples' summed loss. Refuses samples from another weight version."""

    def apply(self, denominator: float, learning_rate_share: float) -> dict[str, float]:
        """Takes one optimizer step, together with the other replicas. Returns each model's gradient norm."""

    def publish(self, version: int) -> None: ...

    def save_checkpoint(self, folder: Path) -> None: ...

    def load_checkpoint(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Writes the actor for `from_pretrained`."""
