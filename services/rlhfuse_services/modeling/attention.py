"""Attention over packed tokens, plugged into transformers through its attention interface."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

IMPLEMENTATION = "rlhfuse"
_QUERY_BLOCK = 512  # bounds the masks of a long sequence, and skips the keys that lie ahead of a block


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


@dataclass
class Prefix:
    """The keys and values of a prompt, computed once for all that continue it."""

    length: int
    layers: list[Tensor] = field(default_factory=list)
    """One [length, 2, kv heads, width] for each layer."""


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence within a pack."""

    length: int
    after: Prefix | None = None
    record: Prefix | None = None
    """Where to keep the segment's own keys and values."""

    @property
    def start(self) -> int:
        return self.after.length if self.after else 0


class PackedAttention:
    """Each segment sees its prefix and, causally, itself."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._lengths = [segment.length for segment in segments]
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def attend(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        outputs = []
        pieces = zip(self._segments, queries.split(self._lengths), keys_values.split(self._lengths), strict=True)
        for segment, own_queries, own in pieces:
            if segment.record is not None:
                segment.record.layers.append(own)
            visible = torch.cat([segment.after.layers[layer.number], own]) if segment.after and segment.start else own
            if segment.length <= _QUERY_BLOCK:
                outputs.append(self._attend_last(own_queries, visible, layer))
                continue
            end = segment.start
            for block in own_queries.split(_QUERY_BLOCK):
                end += len(block)
                outputs.append(self._attend_last(block, visible[:end], layer))
        return torch.cat(outputs).flatten(1, 2)

    def _attend_last(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        """The queries belong to the last positions of the keys."""
        mask = self._mask(len(queries), keys_values, layer.window)
        # With kv heads as the batch, sharing them among query heads is a broadcast that every kernel accepts.
        queries = queries.unflatten(1, (keys_values.shape[2], -1)).permute(1, 2, 0, 3)
        keys, values = (
            half.transpose(0, 1).unsqueeze(1).expand(-1, queries.shape[1], -1, -1) for half in keys_values.unbind(1)
        )
        if layer.softcap:
            scores = soft_cap(queries @ keys.mT * layer.scale, layer.softcap) + mask
            outputs = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        else:
            outputs = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
        return outputs.permute(2, 0, 1, 3)

    def _mask(self, rows: int, keys_values: Tensor, window: int | None) -> Tensor:
        shape = (rows, len(keys_values), window)
        if shape not in self._masks:
            positions = torch.arange(len(keys_values), device=keys_values.device)
            self._masks[shape] = distance_mask(positions[-rows:, None] - positions, window, keys_values.dtype)
        return self._masks[shape]
