"""Elementwise steps hold half of a layer's activations and almost none of its arithmetic, so they are done again in
the backward pass instead of being kept. Matrix products are repeated only where memory calls for it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Recipe = Callable[[], Tensor]

_is_in_checkpoint = ContextVar("is_in_checkpoint", default=False)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or _is_in_checkpoint.get():  # a recipe would keep what a checkpoint is to free
        return function(*inputs)
    result: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    vars(result)["recipe"] = partial(function, *(tensor.detach() for tensor in inputs))
    return result


def checkpointed(layer: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Keeps only the layer's inputs, and runs all of it again in the backward pass."""

    def run(*inputs: Any) -> Any:
        outside = _is_in_checkpoint.set(True)
        try:
            return layer(*inputs, **options)
        finally:
            _is_in_checkpoint.reset(outside)

    return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)


def recipe_of(tensor: Tensor) -> Recipe | None:
    """How to make the tensor again, for a step that would otherwise keep it."""
    return vars(tensor).get("recipe")
