"""The KV cache. It is allocated once for a batch and written in place, and it holds each prompt once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhfuse_services.generation.batch import Capacity, Move
from rlhfuse_services.modeling.attention import Prefix
from rlhfuse_services.modeling.device import Device


class CacheShape(NamedTuple):
    layers: int
    heads: int
    width: int

    @classmethod
    def of(cls, config: Any) -> "CacheShape":
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_hidden_layers, heads, width)

    @property
    def elements_per_token(self) -> int:
        return self.layers * 2 * self.heads * self.width


class KvCache:
    """Both parts are [layer, keys or values, row or slot, kv head, position, width]."""

    def __init__(self, shape: CacheShape, capacity: Capacity, device: Device) -> None:
        def allocate(count: int, tokens: int) -> Tensor:
            # Zeroed, because attention multiplies masked positions by 0, and 0 x NaN is NaN.
            size = (shape.layers, 2, count, shape.heads, tokens, shape.width)
            return torch.zeros(size, dtype=device.dtype, device=device.place)

        self.prefixes = allocate(capacity.rows, capacity.prefix_tokens)
        self.completions = allocate(capacity.slots, capacity.completion_tokens)

    def store_prefix(self, row: int, prefix: Prefix) -> None:
        for index, layer in enumerate(prefix.layers):
            self.prefix(row, prefix.length)[index] = layer.permute(1, 2, 0, 3)

    def prefix(self, row: int, length: int) -> Tensor:
        return self.prefixes[:, :, row, :, :length]

    def completion(self, slot: int, length: int) -> Tensor:
        return self.completions[:, :, slot, :, :length]

    def move_prefix(self, move: Move, length: int) -> None:
        self.prefix(move.target, length).copy_(self.prefix(move.source, length))

    def move_completion(self, move: Move, length: int) -> None:
        self.completion(move.target, length).copy_(self.completion(move.source, length))
