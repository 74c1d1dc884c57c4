"""Attention for one decode step. A group's members read their prompt's keys and values together, once."""

import torch
from torch import Tensor

from rlhfuse_services.generation.cache import KvCache
from rlhfuse_services.generation.decode_inputs import DecodeInputs, DecodeShape
from rlhfuse_services.modeling.attention import LayerRule, distance_mask, soft_cap


class DecodeAttention:
    """It is recorded into CUDA graphs, so it must neither read a tensor's values nor make one from the host's."""

    def __init__(self, cache: KvCache, shape: DecodeShape, inputs: DecodeInputs) -> None:
        self._cache, self._rows, self._span = cache, shape.rows, (shape.prefix_tokens, shape.own_tokens)
        self._own_lengths, self._to_slots, self._to_lanes = inputs.own_lengths, inputs.to_slots, inputs.to_lanes
        self._slots, in_prefix, in_own = (
            torch.arange(count, device=inputs.token_ids.device) for count in (shape.slots, *self._span)
        )

        own_lengths, heads = inputs.own_lengths[:, None], cache.completions.layers[0].shape[2]
        behind_prefix_end = inputs.prefix_lengths[:, None] - in_prefix
        to_prefix = (behind_prefix_end + own_lengths).masked_fill_(behind_prefix_end <= 0, -1)
        distances = torch.cat([to_prefix, own_lengths - in_own], dim=1)
        self._distances = distances[:, None, None].expand(-1, heads, -1, -1).flatten(0, 1)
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
