"""What a back end supplies. Losses, the executor, clipping, checkpoints and weight sync are the same for all."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.pieces import Weight
from rlhfuse_services.modeling.stage import Stage
from rlhfuse_services.trainer.place import Place


class Share(NamedTuple):
    """What a rank's optimizer updates of a weight: its flattened elements from `start` on."""

    weight: Weight
    values: Tensor
    start: int
    updaters: int
    """How many ranks update these same values."""


class Updater(Protocol):
    """How data-parallel replicas divide the work of an update."""

    optimizer: torch.optim.Optimizer
    shares: Sequence[Share]
    summed_bytes: int

    def sum_gradients(self) -> None:
        """Gives each share its whole gradient, together with the other ranks."""

    def step(self) -> None: ...

    def clear_gradients(self) -> None: ...


class Backend(Protocol):
    def build_stage(self, skeleton: PreTrainedModel, layers: range, place: Place, spec: JobSpec) -> Stage:
        """With room for its weights, which are then read into it. The skeleton's are on the meta device."""

    def build_updater(self, stage: Stage, place: Place, spec: JobSpec) -> Updater: ...
