"""A job's workers, and the calls that the coordinator makes to several of them at once."""

import json
import time
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from google.protobuf.empty_pb2 import Empty

from rlhfuse.data.rows import Prompt
from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.settling import Machine
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.trace import Trace
from rlhfuse.planning.weight_routes import is_broadcast, routes
from rlhfuse.planning.work import Activity, Span, Work
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1 import worker_pb2
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.wire.peer import Peer
from rlhfuse_services.wire.settings import host_of

Item = TypeVar("Item")


class Started(NamedTuple):
    window: int
    """The context that all the language models have."""
    devices: list[str]
    model_fingerprints: dict[str, str]
    cache_bytes: float
    """What the generation worker with the least memory has room for."""
    activation_bytes: float
    """What the trainer with the least memory has room for."""


class Fleet:
    def __init__(self, spec: JobSpec, addresses: Sequence[str]) -> None:
        plans = zip(plan_workers(spec.workers), addresses, strict=True)
        self.workers = [Peer(plan, address, spec.workers) for plan, address in plans]
        self._lead = self.workers[0]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await concurrently(worker.channel.close(None) for worker in self.workers)

    def having(self, role: Role) -> list[Peer]:
        return self._of(role, self.workers)

    def health_watches(self) -> list[Coroutine[Any, Any, None]]:
        return [worker.watch_health() for worker in self.workers]

    async def prepare(self) -> list[Machine]:
        """Has the workers pick their devices."""
        self._devices = await concurrently(w.call(w.worker.Prepare, Empty()) for w in self.workers)
        return [Machine(_hardware(device), device.gpu_uuid, device.has_vllm) for device in self._devices]

    async def start(self, spec: JobSpec, columns: Sequence[str]) -> Started:
        def request(rank: int, worker: Peer) -> worker_pb2.StartRequest:
            return worker_pb2.StartRequest(
                spec_json=spec_json,
                roles=worker.roles,
                data_columns=columns,
                rank=rank,
                rendezvous_host=host_of(self._lead.address),
                rendezvous_port=port,
            )

        spec_json, port = spec.model_dump_json(), 0
        broadcasts = (is_broadcast(spec, route) for model in spec.trained for route in routes(spec, model))
        if spec.workers.trainer.has_process_group or any(broadcasts):
            port = (await self._lead.call(self._lead.worker.OpenRendezvous, Empty())).port
        answers = await concurrently(w.call(w.worker.Start, request(rank, w)) for rank, w in enumerate(self.workers))
        generator = min(self._of(Role.GENERATION, range(len(answers))), key=lambda index: answers[index].cache_bytes)
        self.hardware = _hardware(self._devices[generator], any(answer.has_async_function for answer in answers))
        return Started(
            window=min(answer.context_window for answer in answers if answer.context_window),
            devices=sorted({device.device for device in self._devices}),
            model_fingerprints={place: mark for answer in answers for place, mark in answer.model_fingerprints.items()},
            cache_bytes=answers[generator].cache_bytes,
            activation_bytes=min(answer.activation_bytes for answer in self._of(Role.TRAINER, answers)),
        )

    async def encode(self, prompts: Sequence[Prompt]) -> Sequence[worker_pb2.EncodedPrompt]:
        request = worker_pb2.EncodeRequest(prompts_json=map(json.dumps, prompts))
        return (await self._lead.call(self._lead.worker.Encode, request)).prompts

    async def take_trace(self, since: float) -> Trace:
        async def spans_of(worker: Peer) -> list[Span]:
            answer, now = await worker.call(worker.worker.TakeSpans, Empty()), time.perf_counter() - since
            return [
                Span(worker.name, Activity(span.activity), now - span.seconds_ago, span.seconds, Work(*span.work))
                for span in answer.spans
            ]

        spans = [span for spans in await concurrently(map(spans_of, self.workers)) for span in spans]
        return Trace([worker.name for worker in self.workers], self.hardware, spans)

    def _of(self, role: Role, by_worker: Sequence[Item]) -> list[Item]:
        return [item for item, worker in zip(by_worker, self.workers, strict=True) if role in worker.roles]


def _hardware(device: worker_pb2.PrepareResponse, overlaps_functions: bool = False) -> Hardware:
    return Hardware.typical(device.memory_bytes, device.element_bytes, device.device != "cpu", overlaps_functions)
