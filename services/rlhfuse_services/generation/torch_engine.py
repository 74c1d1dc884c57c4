"""The embedded engine: continuous batching on a transformers model."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhfuse.errors import JobError
from rlhfuse.planning.batching import cut_by_budget
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.generation.batch import Batch, Decoding, fit_capacity
from rlhfuse_services.generation.cache import CacheShape, KvCache
from rlhfuse_services.generation.decode_attention import DecodeAttention
from rlhfuse_services.generation.sampler import Sampler
from rlhfuse_services.modeling.models import Policy
from rlhfuse_services.modeling.packing import compute_prefixes, prefix_length
from rlhfuse_services.samples import Group, Sample
from rlhfuse_services.weights.versioned import Versioned

_CACHE_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class Lifted:
    """An unfinished sample, with all that another engine needs to go on with it."""

    decoding: Decoding
    step: int
    weight_version: int
    prefix: list[Tensor]
    completion: list[Tensor]


class TorchEngine:
    def __init__(self, actor: Versioned[Policy], stop_ids: Collection[int], spec: JobSpec) -> None:
        self._actor, self._policy, self._device = actor, actor.model, actor.model.device
        self._stop_ids, self._spec = frozenset(stop_ids), spec
        self._sampler = Sampler(self._policy.config.vocab_size, spec.training.seed)
        self._waiting: deque[list[Decoding]] = deque()
        self._noise: dict[Decoding, np.random.Generator] = {}
        self._arriving: dict[Group, Lifted] = {}
        self._running: tuple[Batch, KvCache] | None = None
        self._step = 0

    @property
    def is_idle(self) -> bool:
        return not self._noise

    def submit(self, groups: Sequence[Group], step: int, weight_version: int) -> None:
        for group in groups:
            members = [Decoding(group, member) for member in range(self._spec.algorithm.group_size)]
            self._enqueue(members, step, weight_version)

    @torch.inference_mode()
    def advance(self) -> list[tuple[Group, Sample]]:
        batch, cache = self._running = self._running or self._allocate()
        self._prefill(batch.admit(self._waiting), batch, cache)
        attention = DecodeAttention(cache, batch, self._device)
        inputs = self._device.tensor([decoding.next_input for decoding in batch.slots])
        logits = self._policy.logits(self._policy.hidden_states(inputs, attention.positions, attention))
        tokens, logprobs = self._sampler.draw(logits, [self._noise[decoding] for decoding in batch.slots])

        finished = []
        for decoding, token, logprob in zip(batch.slots, tokens.tolist(), logprobs.tolist(), strict=True):
            if not math.isfinite(logprob):
                raise JobError(
                    "the actor's logits are not finite; if it has diverged, lower spec.training.learningRate"
                )
            decoding.token_ids.append(token)
            decoding.logprobs.append(logprob)
            if token in self._stop_ids or len(decoding.token_ids) == self._spec.sampling.max_new_tokens:
                finished.append(decoding)
        if finished:
            self._remove(finished, batch, cache)
        return [(decoding.group, self._sample(decoding)) for decoding in finished]

    @torch.inference_mode()
    def lift(self, group_index: int, member: int) -> Lifted:
        """Takes a running sample out of the engine, with its part of the cache."""
        assert self._running
        batch, cache = self._running
        slot = [(decoding.group.index, decoding.member) for decoding in batch.slots].index((group_index, member))
        decoding = batch.slots[slot]
        prefix = cache.prefixes.copy(batch.rows.index(decoding.group), prefix_length(decoding.group))
        completion = cache.completions.copy(slot, len(decoding.token_ids))
        self._remove([decoding], batch, cache)
        return Lifted(decoding, self._step, self._actor.version, prefix, completion)

    def adopt(self, lifted: Lifted) -> None:
        """Goes on with a sample that an engine lifted, without computing any of its tokens again."""
        old = lifted.decoding
        group = Group(old.group.index, old.group.prompt_index, old.group.prompt_ids)  # a row of its own
        self._enqueue([Decoding(group, old.member, old.token_ids, old.logprobs)], lifted.step, lifted.weight_version)
        self._arriving[group] = lifted

    def clear(self) -> None:
        for held in (self._waiting, self._noise, self._arriving):
            held.clear()
        self._release()

    def _enqueue(self, cohort: list[Decoding], step: int, weight_version: int) -> None:
        self._actor.at(weight_version)
        self._step = step
        self._waiting.append(cohort)
        for one in cohort:
            self._noise[one] = self._sampler.noise_for(step, one.group.index, one.member, len(one.token_ids))

    def _allocate(self) -> tuple[Batch, KvCache]:
        for kernel in self._policy.kernels:
            kernel.prepare()
        shape = CacheShape.of(self._policy.config)
        token_bytes = shape.elements_per_token * self._device.dtype.itemsize
        capacity = fit_capacity(
            self._waiting,
            new_tokens=self._spec.sampling.max_new_tokens,
            most_samples=self._spec.workers.generation.max_batch_size,
            tokens=int(self._device.free_bytes() * _CACHE_SHARE_OF_FREE_MEMORY) // token_bytes,
        )
        return Batch(capacity), KvCache(shape, capacity, self._device)

    def _release(self) -> None:
        self._running = None
        for kernel in self._policy.kernels:
            kernel.release()

    def _prefill(self, admitted: Sequence[Group], batch: Batch, cache: KvCache) -> None:
        fresh = [group for group in admitted if group not in self._arriving]
        budget = self._device.token_budget(self._spec.training.micro_batch_tokens)
        for groups in cut_by_budget(fresh, prefix_length, budget):
            for group, prefix in zip(groups, compute_prefixes(self._policy, groups), strict=True):
                cache.prefixes.write(batch.rows.index(group), prefix.layers)
        for group in admitted:
            if lifted := self._arriving.pop(group, None):
                slot = [decoding.group for decoding in batch.slots].index(group)
                cache.prefixes.write(batch.rows.index(group), lifted.prefix)
                cache.completions.write(slot, lifted.completion)

    def _remove(self, leaving: Sequence[Decoding], batch: Batch, cache: KvCache) -> None:
        for decoding in leaving:
            del self._noise[decoding]
        slot_moves, row_moves = batch.remove(leaving)
        for move in slot_moves:
            cache.completions.move(move, len(batch.slots[move.target].token_ids))
        for move in row_moves:
            cache.prefixes.move(move, prefix_length(batch.rows[move.target]))
        if not batch.slots:
            self._release()

    def _sample(self, decoding: Decoding) -> Sample:
        return Sample(
            member=decoding.member,
            weight_version=self._actor.version,
            completion_ids=np.array(decoding.token_ids, np.int32),
            logprobs=np.array(decoding.logprobs, np.float32),
            stopped=decoding.token_ids[-1] in self._stop_ids,
        )
