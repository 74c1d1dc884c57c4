"""Consecutive layers of a language model, as one rank runs them. A whole model is its own only stage."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from rlhfuse_services.modeling.attention import Attention
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.linear import LinearKernel
from rlhfuse_services.modeling.pieces import Weight


class Stage(Protocol):
    module: nn.Module
    device: Device
    config: Any
    """transformers' config of the whole model."""
    layers: range
    weights: Sequence[Weight]
    kernels: Sequence[LinearKernel]

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, received: Tensor | None = None
    ) -> Tensor:
        """[tokens, hidden]. Every stage but the first goes on from what it has `received`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the whole vocabulary. Only an actor's last stage has them."""


def is_last(stage: Stage) -> bool:
    layers: int = stage.config.num_hidden_layers
    return stage.layers.stop == layers
