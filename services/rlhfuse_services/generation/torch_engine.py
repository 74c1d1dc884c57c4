"""The embedded engine: continuous batching on a transformers model."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from rlhfuse.planning.memory import CACHE_SHARE_OF_FREE_MEMORY
from rlhfuse.planning.work import Activity, Work, one_pass
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.generation.batch import Batch, Capacity, Decoding, fit_capacity
from rlhfuse_services.generation.cache import CacheShape, KvCache
from rlhfuse_services.generation.decoder import Decoder
from rlhfuse_services.generation.sampler import Sampler
from rlhfuse_services.migration.tail import CacheLayout, Layers, Lifted, Tail
from rlhfuse_services.modeling.models import Policy
from rlhfuse_services.modeling.out_of_memory import SMALLER_BATCH, SMALLER_PASSES, SPLIT_MODELS, if_out_of_memory
from rlhfuse_services.modeling.packing import compute_caches, prefix_length
from rlhfuse_services.samples import Group, Sample
from rlhfuse_services.weights.versioned import Versioned


class TorchEngine:
    def __init__(self, actor: Versioned[Policy], stop_ids: Collection[int], spec: JobSpec) -> None:
        self._actor, self._policy, self._device = actor, actor.model, actor.model.device
        self._stop_ids, self._spec = frozenset(stop_ids), spec
        self._shape = shape = CacheShape.of(self._policy.config)
        self.cache_layout = CacheLayout((shape.layers, 2, shape.heads, shape.width), self._device.dtype)
        self._sampler = Sampler(self._policy.config.vocab_size, spec.training.seed)
        self._decoder = Decoder(self._policy, self._sampler, spec.algorithm.group_size)
        self._waiting: deque[list[Decoding]] = deque()
        self._noise: dict[Decoding, np.random.Generator] = {}
        self._arriving: dict[Group, Sequence[Layers]] = {}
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
    @if_out_of_memory("while decoding", SMALLER_BATCH)
    def advance(self) -> list[tuple[Group, Sample]]:
        if self.is_idle:
            return []
        began = time.perf_counter()
        batch, cache = self._running = self._running or self._allocate()
        if prefilled := self._fill_caches(batch.admit(self._waiting), batch, cache):
            self._device.timeline.add(Activity.PREFILL, began, one_pass(group.part for group in prefilled))
            began = time.perf_counter()
        work = Work(1, len(batch.slots), sum(len(one.group.prompt_ids) + len(one.token_ids) for one in batch.slots))
        work = work.scaled(self._decoder.steps_for(batch))
        if finished := self._decode(batch, cache):
            self._remove(finished, batch, cache)
        self._device.timeline.add(Activity.DECODE, began, work)
        return [(decoding.group, self._sample(decoding)) for decoding in finished]

    def make_room(self) -> None:
        """It frees its cache whenever it runs out of samples."""

    def lift(self) -> Lifted:
        """The tails' caches are views, so nothing is copied."""
        tails = [self._tail(cohort, self._arriving.get(cohort[0].group, ())) for cohort in self._waiting]
        if self._running:
            batch, cache = self._running
            slots = {decoding: slot for slot, decoding in enumerate(batch.slots)}
            for row, cohort in enumerate(batch.cohorts()):
                prefix = cache.prefixes.read(row, prefix_length(cohort[0].group))
                own = (cache.completions.read(slots[one], len(one.token_ids)) for one in cohort)
                tails.append(self._tail(cohort, [prefix, *own]))
        for held in (self._waiting, self._noise, self._arriving):
            held.clear()
        self._release()
        return Lifted(tails, self._step, self._actor.version)

    @torch.inference_mode()
    @if_out_of_memory("while taking in migrated samples", SMALLER_BATCH)
    def adopt(self, lifted: Lifted) -> None:
        for tail in lifted.tails:
            group = tail.group
            cohort = [Decoding.of(group, sample) for sample in group.samples]
            self._enqueue(cohort, lifted.step, lifted.weight_version)
            if tail.caches:
                self._arriving[group] = tail.caches
        if self._running:
            batch, cache = self._running
            wanted = self._fit([*batch.cohorts(), *self._waiting], held_tokens=batch.capacity.tokens)
            if (capacity := Capacity(*map(max, wanted, batch.capacity))) != batch.capacity:
                self._decoder.forget_addresses()
                batch.capacity = capacity
                cache.grow(capacity)

    def _enqueue(self, cohort: list[Decoding], step: int, weight_version: int) -> None:
        self._actor.at(weight_version)
        self._step = step
        self._waiting.append(cohort)
        for one in cohort:
            self._noise[one] = self._sampler.noise_for(step, one.group.index, one.member, len(one.token_ids))

    def _allocate(self) -> tuple[Batch, KvCache]:
        self._device.frozen.send_home()
        with if_out_of_memory("for the copy of the actor that decodes", SPLIT_MODELS):
            for kernel in self._policy.stage.kernels:
                kernel.prepare()
        capacity = self._fit(self._waiting)
        return Batch(capacity), KvCache(self._shape, capacity, self._device)

    def _fit(self, cohorts: Collection[Sequence[Decoding]], held_tokens: int = 0) -> Capacity:
        free_tokens = self._device.free_bytes() // (self._shape.elements_per_token * self._device.dtype.itemsize)
        return fit_capacity(
            cohorts,
            new_tokens=self._spec.sampling.max_new_tokens,
            most_samples=self._spec.workers.generation.max_batch_size,
            tokens=int((free_tokens + held_tokens) * CACHE_SHARE_OF_FREE_MEMORY),
        )

    def _release(self) -> None:
        self._decoder.forget_addresses()
        self._running = None
        for kernel in self._policy.stage.kernels:
            kernel.release()

    @if_out_of_memory("while reading prompts", SMALLER_PASSES)
    def _fill_caches(self, admitted: Sequence[Group], batch: Batch, cache: KvCache) -> list[Group]:
        """Returns the groups whose caches had to be computed."""
        if not admitted:
            return []
        rows = {group: row for row, group in enumerate(batch.rows)}
        slots = {(one.group, one.member): slot for slot, one in enumerate(batch.slots)}

        def store(group: Group, sample: Sample | None, layers: Layers) -> None:
            if sample:
                cache.completions.write(slots[group, sample.member], layers)
            else:
                cache.prefixes.write(rows[group], layers)

        uncached = [group for group in admitted if group not in self._arriving]
        budget = self._device.token_budget(self._spec.training.micro_batch_tokens)
        for computed in compute_caches(self._policy, uncached, budget):
            store(*computed)
        for group in admitted:
            for sample, layers in zip([None, *group.samples], self._arriving.pop(group, ()), strict=False):
                store(group, sample, layers)
        return uncached

    def _decode(self, batch: Batch, cache: KvCache) -> list[Decoding]:
        tokens, logprobs = self._decoder.draw(batch, cache, [self._noise[decoding] for decoding in batch.slots])
        drawn = zip(batch.slots, tokens, logprobs, strict=True)
        return [decoding for decoding, ids, values in drawn if self._extend(decoding, ids, values)]

    def _extend(self, decoding: Decoding, tokens: Sequence[int], logprobs: Sequence[float]) -> bool:
        """Returns whether the sample has ended. What was drawn after its end is dropped."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            decoding.append(token, logprob)
            if token in self._stop_ids or len(decoding.token_ids) == self._spec.sampling.max_new_tokens:
                return True
        return False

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

    def _tail(self, cohort: Sequence[Decoding], caches: Sequence[Layers]) -> Tail:
        return Tail(replace(cohort[0].group, samples=[self._sample(one) for one in cohort]), caches)

    def _sample(self, decoding: Decoding) -> Sample:
        return decoding.as_sample(self._actor.version, self._stop_ids)
