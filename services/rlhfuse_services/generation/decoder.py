"""Draws the next tokens of a batch. A GPU draws a burst of them, and the host reads them back once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlhfuse_services.generation.batch import Batch
from rlhfuse_services.generation.cache import CacheShape, KvCache
from rlhfuse_services.generation.decode_attention import DecodeAttention
from rlhfuse_services.generation.decode_inputs import DecodeInputs, DecodeShape
from rlhfuse_services.generation.sampler import Sampler
from rlhfuse_services.modeling.cuda_graphs import CudaGraphs
from rlhfuse_services.modeling.models import Policy

BURST_TOKENS = 8  # a sample that stops wastes half of these on average, and a migration waits for as many


class Decoder:
    def __init__(self, policy: Policy, sampler: Sampler, group_size: int) -> None:
        self._policy, self._device, self._sampler, self._group_size = policy, policy.device, sampler, group_size
        self._heads = CacheShape.of(policy.config).heads
        self._graphs = CudaGraphs(self._device.place) if self._device.is_tuned else None

    def steps_for(self, batch: Batch) -> int:
        """No sample may run past its shelf of the cache, even one that has stopped."""
        if not self._device.is_gpu:
            return 1
        return min(BURST_TOKENS, batch.capacity.completion_tokens - max(len(one.token_ids) for one in batch.slots))

    def draw(
        self, batch: Batch, cache: KvCache, noise: Sequence[np.random.Generator]
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Each slot's tokens and log-probabilities. They go on past a stop token."""
        steps = self.steps_for(batch)
        shape = DecodeShape.of(batch, steps)
        if self._graphs:
            shape = shape.bucketed(batch.capacity, self._group_size)
        inputs = DecodeInputs.of(batch, shape, self._heads, self._device)
        forward, drawn = partial(self._hidden_states, cache, shape), list[tuple[Tensor, Tensor]]()
        for _ in range(steps):
            if drawn:
                inputs.go_on_with(drawn[-1][0])
            hidden = self._graphs.run(shape, forward, inputs) if self._graphs else forward(*inputs)
            # Outside the graph: the host makes this token's noise while the device runs the layers.
            drawn.append(self._sampler.draw(self._policy.logits(hidden[: len(noise)]), noise))
        tokens, logprobs = (torch.stack(each, dim=1).tolist() for each in zip(*drawn, strict=True))
        return tokens, logprobs

    def forget_addresses(self) -> None:
        """Due before the cache or the prepared weights are freed or replaced."""
        if self._graphs:
            self._graphs.drop()

    def _hidden_states(self, cache: KvCache, shape: DecodeShape, *tensors: Tensor) -> Tensor:
        inputs = DecodeInputs(*tensors)
        positions, attention = inputs.prefix_lengths + inputs.own_lengths, DecodeAttention(cache, shape, inputs)
        return self._policy.stage.hidden_states(inputs.token_ids, positions, attention)
