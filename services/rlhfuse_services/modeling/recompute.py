"""Elementwise steps hold half of a layer's activations and almost none of its arithmetic, so they are done again in
the backward pass instead of being kept. No matrix product is ever repeated."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Recipe = Callable[[], Tensor]


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*inputs)
    result: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    vars(result)["recipe"] = partial(function, *(tensor.detach() for tensor in inputs))
    return result


def recipe_of(tensor: Tensor) -> Recipe | None:
    """How to make the tensor again, for a step that would otherwise keep it."""
    return vars(tensor).get("recipe")
