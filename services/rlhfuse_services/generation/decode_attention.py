"""Attention for one decode step. A group's members read their prompt's keys and values together, once."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from rlhfuse_services.generation.batch import Batch
from rlhfuse_services.generation.cache import KvCache
from rlhfuse_services.modeling.attention import LayerRule, distance_mask, soft_cap
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.packing import prefix_length


class DecodeAttention:
    def __init__(self, cache: KvCache, batch: Batch, device: Device) -> None:
        prefix_lengths = np.array([prefix_length(decoding.group) for decoding in batch.slots])
        own_lengths = np.array([len(decoding.token_ids) for decoding in batch.slots])
        self.positions = device.tensor(prefix_lengths + own_lengths)
        self._span = (int(prefix_lengths.max()), int(own_lengths.max()) + 1)
        slots, heads = len(batch.slots), cache.completions.layers[0].shape[2]
        self._cache, self._rows = cache, len(batch.rows)
        self._slots, self._own_lengths = device.tensor(np.arange(slots)), device.tensor(own_lengths)
        self._to_slots, self._to_lanes = map(device.tensor, _lanes(batch, heads))

        behind_prefix_end = prefix_lengths[:, None] - np.arange(self._span[0])
        to_prefix = np.where(behind_prefix_end > 0, behind_prefix_end + own_lengths[:, None], -1)
        to_own = own_lengths[:, None] - np.arange(self._span[1])
        self._distances = device.tensor(np.concatenate([to_prefix, to_own], axis=1).repeat(heads, axis=0)[:, None])
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, queries: Tensor, keys_values: Tensor, layer: LayerRule) -> Tensor:
        prefixes, completions = self._cache.prefixes.layers[layer.number], self._cache.completions.layers[layer.number]
        completions[:, self._slots, :, self._own_lengths] = keys_values
        prefix_keys, prefix_values = prefixes[:, : self._rows, :, : self._span[0]].flatten(1, 2)
        own_keys, own_values = completions[:, : len(queries), :, : self._span[1]].flatten(1, 2)
        if layer.window not in self._masks:
            self._masks[layer.window] = distance_mask(self._distances, layer.window, queries.dtype)

        # [slots x kv heads, query heads for each, width]
        scaled = (queries * layer.scale).reshape(len(own_keys), -1, queries.shape[2])
        scores = torch.cat([self._times_prefix(scaled, prefix_keys.mT), torch.bmm(scaled, own_keys.mT)], dim=2)
        scores = soft_cap(scores, layer.softcap).add_(self._masks[layer.window])
        on_prefix, on_own = scores.softmax(2, dtype=torch.float32).to(queries.dtype).split(self._span, dim=2)
        return torch.baddbmm(self._times_prefix(on_prefix, prefix_values), on_own, own_values).view(queries.shape)

    def _times_prefix(self, by_slot: Tensor, prefixes: Tensor) -> Tensor:
        """Multiplies each slot's matrix by its prompt's, with one product for all the slots of a prompt."""
        lanes, height = len(self._to_lanes), by_slot.shape[1]
        by_prompt = by_slot.index_select(0, self._to_lanes)
        product = torch.bmm(by_prompt.view(len(prefixes), lanes // len(prefixes) * height, by_slot.shape[2]), prefixes)
        return product.view(lanes, height, prefixes.shape[2]).index_select(0, self._to_slots)


def _lanes(batch: Batch, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices from [row, head, lane] to [slot, head] and back. Each slot has a lane in its prompt's row."""
    row_of = {group: row for row, group in enumerate(batch.rows)}
    taken: Counter[int] = Counter()
    rows, lanes = [], []
    for decoding in batch.slots:
        rows.append(row_of[decoding.group])
        lanes.append(taken[rows[-1]])
        taken[rows[-1]] += 1
    width = max(taken.values())
    to_slots = ((np.array(rows)[:, None] * heads + np.arange(heads)) * width + np.array(lanes)[:, None]).ravel()
    to_lanes = np.zeros(len(batch.rows) * heads * width, np.int64)  # a spare lane repeats slot 0 and is never read
    to_lanes[to_slots] = np.arange(len(to_slots))
    return to_slots, to_lanes
