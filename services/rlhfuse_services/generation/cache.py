"""The KV cache. It is allocated for a whole batch and written in place, and it holds each prompt once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlhfuse_services.generation.batch import Capacity, Move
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


class Shelves:
    """Keys and values for a number of sequences: one [keys or values, shelf, kv head, position, width] for each layer.

    Layers are apart so that the cache fits into the gaps that training leaves in memory.
    """

    def __init__(self, shape: CacheShape, shelves: int, tokens: int, device: Device) -> None:
        size = (2, shelves, shape.heads, tokens, shape.width)
        # Zeroed, because attention multiplies masked positions by 0, and 0 x NaN is NaN.
        self.layers = [torch.zeros(size, dtype=device.dtype, device=device.place) for _ in range(shape.layers)]

    def read(self, shelf: int, length: int) -> list[Tensor]:
        """Views, each [position, keys or values, kv head, width]."""
        return [layer[:, shelf, :, :length].permute(2, 0, 1, 3) for layer in self.layers]

    def grow(self, shelves: int, tokens: int) -> None:
        """A layer at a time, so that the old and the new are never both whole."""
        for number, layer in enumerate(self.layers):
            if any(padding := (0, 0, 0, tokens - layer.shape[3], 0, 0, 0, shelves - layer.shape[1])):
                self.layers[number] = functional.pad(layer, padding)

    def write(self, shelf: int, layers: Sequence[Tensor]) -> None:
        if layers:
            torch._foreach_copy_(self.read(shelf, len(layers[0])), list(layers))

    def move(self, move: Move, length: int) -> None:
        self.write(move.target, self.read(move.source, length))


class KvCache:
    def __init__(self, shape: CacheShape, capacity: Capacity, device: Device) -> None:
        self.prefixes = Shelves(shape, capacity.rows, capacity.prefix_tokens, device)
        self.completions = Shelves(shape, capacity.slots, capacity.completion_tokens, device)

    def grow(self, capacity: Capacity) -> None:
        self.prefixes.grow(capacity.rows, capacity.prefix_tokens)
        self.completions.grow(capacity.slots, capacity.completion_tokens)
