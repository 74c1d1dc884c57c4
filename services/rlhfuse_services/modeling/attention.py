"""Hands a transformers model's attention to whichever object knows the layout of the tokens in the pass."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "rlhfuse"


class LayerRule(NamedTuple):
    """How one layer attends."""

    number: int
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    """Knows which of a forward pass's tokens may see which keys."""

    def attend(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        """[tokens, heads, width] and [tokens, 2, kv heads, width] to [tokens, heads, width]."""


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = LayerRule(module.layer_idx, scale, options.get("sliding_window"), options.get("softcap"))
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    keys_values = torch.stack([key.transpose(1, 2).to(value.dtype), value.transpose(1, 2)], dim=2).squeeze(0)
    attention: Attention = options["rlhfuse_attention"]
    return attention.attend(query.transpose(1, 2).squeeze(0).to(value.dtype), keys_values, layer).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(scores / cap) * cap if cap else scores


def distance_mask(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to scores, given how far each key lies behind its query."""
    hidden = (distances < 0) | (distances >= window) if window else distances < 0
    return torch.zeros_like(distances, dtype=dtype).masked_fill_(hidden, -torch.inf)
