"""Attention for a pack of sequences: each sees its prompt's prefix and, causally, itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlhfuse_services.modeling import flash_attention
from rlhfuse_services.modeling.attention import LayerRule, distance_mask, soft_cap

_QUERY_BLOCK = 512  # bounds the masks of a long sequence, and skips the keys that lie ahead of a block
_SMALLEST_WORTHWHILE_CALL = 128


@dataclass
class Prefix:
    """The keys and values of a prompt, computed once for all that continue it."""

    length: int
    layers: list[Tensor] = field(default_factory=list)
    """One [length, 2, kv heads, width] for each layer."""

    def keep(self, keys_values: Tensor, layer: LayerRule) -> None:
        if layer.number == len(self.layers):  # a checkpointed layer comes by again in the backward pass
            self.layers.append(keys_values)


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
    def __init__(self, segments: Sequence[Segment], first_layer: int = 0, may_fuse: bool = False) -> None:
        self._first_layer = first_layer
        self._fused = _Fused(segments) if may_fuse else None
        self._runs: list[_Run] = []
        for segment in segments:
            if self._runs and self._runs[-1].has_room(segment):
                self._runs[-1].lengths.append(segment.length)
            else:
                self._runs.append(_Run(segment))
        self._lengths = [sum(run.lengths) for run in self._runs]

    def attend(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        layer = layer._replace(number=layer.number - self._first_layer)  # a prefix holds only this stage's
        if self._fused and flash_attention.accepts(queries, layer):
            return self._fused.attend(queries, keys_values, layer)
        pieces = zip(self._runs, queries.split(self._lengths), keys_values.split(self._lengths), strict=True)
        return torch.cat([block for run, *tensors in pieces for block in run.attend(*tensors, layer=layer)]).flatten(
            1, 2
        )


class _Fused:
    """All segments in one call. They pick their keys from the pack's own, followed by each prefix's once."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments, self._lengths = segments, [segment.length for segment in segments]
        self._prefixes = list({id(one.after): one.after for one in segments if one.after and one.start}.values())
        self._sequences: flash_attention.Sequences | None = None

    def attend(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        self._sequences = self._sequences or flash_attention.Sequences.of(
            self._lengths, self._key_rows(), queries.device
        )
        for segment, own in zip(self._segments, keys_values.split(self._lengths), strict=True):
            if segment.record is not None:
                segment.record.keep(own, layer)
        visible = torch.cat([keys_values, *(prefix.layers[layer.number] for prefix in self._prefixes)])
        return flash_attention.attend(queries, visible, self._sequences, layer)

    def _key_rows(self) -> list[np.ndarray]:
        ends = np.cumsum([*self._lengths, *(prefix.length for prefix in self._prefixes)])
        rows, count = np.split(np.arange(ends[-1]), ends[:-1]), len(self._segments)
        of_prefix = dict(zip(map(id, self._prefixes), rows[count:], strict=True))
        return [
            np.concatenate([of_prefix[id(segment.after)], own]) if segment.start else own
            for segment, own in zip(self._segments, rows[:count], strict=True)
        ]


class _Run:
    """Neighbouring segments of a prompt that attend in one call, so that short ones do not each copy its prefix."""

    def __init__(self, first: Segment) -> None:
        self._first = first
        self.lengths = [first.length]
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def has_room(self, segment: Segment) -> bool:
        shares_prefix = segment.after is not None and segment.after is self._first.after and not segment.record
        return shares_prefix and sum(self.lengths) + segment.length <= max(segment.start, _SMALLEST_WORTHWHILE_CALL)

    def attend(self, queries: Tensor, own: Tensor, *, layer: LayerRule) -> list[Tensor]:
        first = self._first
        if first.record is not None:
            first.record.keep(own, layer)
        visible = torch.cat([first.after.layers[layer.number], own]) if first.after and first.start else own
        blocks, end = [], first.start
        for block in queries.split(_QUERY_BLOCK):
            end += len(block)
            if (end, layer.window) not in self._masks:
                distances = torch.tensor(self._distances(end - len(block), end), device=own.device)
                self._masks[end, layer.window] = distance_mask(distances, layer.window, own.dtype)
            blocks.append(_attend(block, visible[:end], self._masks[end, layer.window], layer))
        return blocks

    def _distances(self, begin: int, end: int) -> np.ndarray:
        """From the queries in [begin, end) back to each key. A key of another segment counts as lying ahead."""
        start = self._first.start
        positions = np.concatenate([np.arange(start), *(start + np.arange(length) for length in self.lengths)])[:end]
        owners = np.repeat(np.arange(len(self.lengths) + 1), [start, *self.lengths])[:end]
        is_visible = (owners == 0) | (owners == owners[begin:, None])
        return np.where(is_visible, positions[begin:, None] - positions, -1)


def _attend(queries: Tensor, keys_values: Tensor, mask: Tensor, layer: LayerRule) -> Tensor:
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
