"""The engine protocol on vLLM."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count, groupby

import torch
from transformers import PreTrainedModel

from rlhfuse.planning.work import Activity, Work
from rlhfuse.seeds import Purpose, random_stream
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.generation.batch import Decoding
from rlhfuse_services.generation.vllm.messages import Cache, Output, Request, Settings
from rlhfuse_services.generation.vllm.options import engine_options
from rlhfuse_services.generation.vllm.process import VllmProcess
from rlhfuse_services.generation.vllm.weights import VllmWeights
from rlhfuse_services.migration.tail import CacheLayout, Lifted, Tail
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.modeling.skeleton import stored_tensors
from rlhfuse_services.samples import Group, Sample

_HEALTH_DEADLINES = 10  # a step may have a kernel to compile


class VllmEngine:
    def __init__(
        self,
        skeleton: PreTrainedModel,
        stop_ids: Collection[int],
        spec: JobSpec,
        device: Device,
        *,
        sleeps: bool,
        spared_bytes: int = 0,
    ) -> None:
        """It `sleeps` if the device has other work too, and leaves `spared_bytes` free even while it is awake."""
        self._stop_ids, self._spec, self._device = frozenset(stop_ids), spec, device
        device.release_spare_memory()
        options = engine_options(spec, skeleton, device, sleeps=sleeps, spared_bytes=spared_bytes)
        self.process = VllmProcess(device.place.index or 0)
        self.process.call("start", Settings(options, spec.sampling, sorted(stop_ids)))
        self.process.expect_answers_within(_HEALTH_DEADLINES * spec.workers.health_deadline_seconds)
        self.window: int = options["max_model_len"]
        self.cache_bytes: int = options["kv_cache_memory_bytes"] * options["tensor_parallel_size"]
        self.cache_layout: CacheLayout = self.process.call("cache_layout")
        self.weights = VllmWeights(self.process, skeleton, device)
        stored = sorted(stored_tensors(skeleton, spec, "actor"), key=lambda pair: pair[0])
        self.weights.receive((Piece(name, (), 0, 0, tensor.reshape(len(tensor), -1)) for name, tensor in stored), 0)
        self._running: dict[str, Decoding] = {}
        self._names, self._step = map(str, count()), 0

    @property
    def is_idle(self) -> bool:
        return not self._running

    def submit(self, groups: Sequence[Group], step: int, weight_version: int) -> None:
        members = range(self._spec.algorithm.group_size)
        self._add([(Decoding(group, member), None) for group in groups for member in members], step, weight_version)

    def advance(self) -> list[tuple[Group, Sample]]:
        began, outputs = time.perf_counter(), list[Output]()
        while self._running and not outputs:  # a step may be all prefill, or only be scheduled ahead
            outputs = self.process.call("step")
        decodings = [self._running[output.id] for output in outputs]
        attended = sum(len(one.group.prompt_ids) + len(one.token_ids) for one in decodings)
        if prefilled := [Work.of_sequence(output.prefilled) for output in outputs if output.prefilled]:
            self._device.timeline.add(Activity.PREFILL, began, Work.total([Work(), *prefilled]))
        elif outputs:
            self._device.timeline.add(Activity.DECODE, began, Work(1, len(outputs), attended))
        for decoding, output in zip(decodings, outputs, strict=True):
            for token, logprob in zip(output.token_ids, output.logprobs, strict=True):
                decoding.append(token, logprob)
        finished = [self._running.pop(output.id) for output in outputs if output.is_finished]
        return [(decoding.group, decoding.as_sample(self.weights.version, self._stop_ids)) for decoding in finished]

    def make_room(self) -> None:
        if self.is_idle:
            self.process.call("sleep")

    def lift(self) -> Lifted:
        cohorts = {group: dict(own) for group, own in groupby(self._running.items(), lambda pair: pair[1].group)}
        self.process.call("abort", {name: _cached_tokens(one) for name, one in self._running.items()})
        self._running, tails, wants_caches = {}, [], self._spec.fusion.migration.mechanism != "tokens"
        for group, own in cohorts.items():
            samples = [one.as_sample(self.weights.version, self._stop_ids) for one in own.values()]
            caches = (
                self.process.call("read_caches", list(own), self.cache_layout.shared_blocks(group))
                if wants_caches
                else []
            )
            tails.append(Tail(replace(group, samples=samples), [blocks.unbind(1) for blocks in caches]))
        self.process.call("drain")
        return Lifted(tails, self._step, self.weights.version)

    def adopt(self, lifted: Lifted) -> None:
        for tail in lifted.tails:
            arrivals: list[tuple[Decoding, Cache | None]] = []
            sequences = [torch.stack(list(layers), dim=1) for layers in tail.caches]
            for number, sample in enumerate(tail.group.samples, start=1):
                one = Decoding.of(tail.group, sample)
                cache = Cache(sequences[0], sequences[number], _cached_tokens(one)) if sequences else None
                arrivals.append((one, cache))
            self._add(arrivals, lifted.step, lifted.weight_version)

    def _add(self, arrivals: Sequence[tuple[Decoding, Cache | None]], step: int, weight_version: int) -> None:
        self.weights.require(weight_version)
        if self.is_idle:
            self._device.release_spare_memory()
        self._step, requests = step, []
        for one, cache in arrivals:
            name, so_far = next(self._names), len(one.token_ids)
            # A seed for each stretch: with its first one, a moved sample would draw the same numbers again.
            stream = random_stream(
                self._spec.training.seed, Purpose.VLLM_SEEDS, step, one.group.index, one.member, so_far
            )
            ids, left = [*one.group.prompt_ids.tolist(), *one.token_ids], self._spec.sampling.max_new_tokens - so_far
            requests.append(Request(name, ids, left, int(stream.integers(1 << 63)), cache))
            self._running[name] = one
        self.process.call("add", requests)


def _cached_tokens(decoding: Decoding) -> int:
    """All but the last, which is the next step's input."""
    return len(decoding.group.prompt_ids) + len(decoding.token_ids) - 1
