"""A job's workers, and the calls that the coordinator makes to several of them at once."""

import json
import time
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from google.protobuf.empty_pb2 import Empty

from rlhfuse.data.rows import Prompt
from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.memory import CACHE_SHARE_OF_FREE_MEMORY
from rlhfuse.planning.shares import share_out
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.trace import Trace
from rlhfuse.planning.work import Activity, Span, Work
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1 import trainer_pb2, weights_pb2, worker_pb2
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.coordinator.updates import Outcome, Update, needing_a_pass
from rlhfuse_services.samples import Group, select
from rlhfuse_services.wire.codec import encode_group
from rlhfuse_services.wire.peer import Peer
from rlhfuse_services.wire.settings import host_of


async def accumulate(trainer: Peer, groups: Sequence[Group]) -> trainer_pb2.LossTotals:
    return await trainer.call(trainer.trainer.Accumulate, (encode_group(replace(g, row_json="")) for g in groups))


class Started(NamedTuple):
    window: int
    """The context that all the language models have."""
    devices: list[str]
    model_fingerprints: dict[str, str]
    cache_bytes: float
    """What the generation worker with the least memory has room for."""


class Fleet:
    def __init__(self, spec: JobSpec, addresses: Sequence[str]) -> None:
        self._spec = spec
        plans = zip(plan_workers(spec.workers), addresses, strict=True)
        self.workers = [Peer(plan, address, spec.workers) for plan, address in plans]
        self._trainers = self.having(Role.TRAINER)
        self._lead = self._trainers[0]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await concurrently(worker.channel.close(None) for worker in self.workers)

    def having(self, role: Role) -> list[Peer]:
        return [worker for worker in self.workers if role in worker.roles]

    def health_watches(self) -> list[Coroutine[Any, Any, None]]:
        return [worker.watch_health() for worker in self.workers]

    async def start(self, columns: Sequence[str]) -> Started:
        spec_json = self._spec.model_dump_json()
        answers = await concurrently(
            w.call(w.worker.Start, worker_pb2.StartRequest(spec_json=spec_json, roles=w.roles, data_columns=columns))
            for w in self.workers
        )
        if len(self._trainers) > 1:
            await self._join_trainers()
        generators = (answer for answer, w in zip(answers, self.workers, strict=True) if Role.GENERATION in w.roles)
        least = min(generators, key=lambda answer: answer.free_bytes)
        overlaps = any(answer.has_async_function for answer in answers)
        self.hardware = Hardware.typical(least.memory_bytes, least.element_bytes, least.device != "cpu", overlaps)
        return Started(
            window=min(answer.context_window for answer in answers if answer.context_window),
            devices=sorted({answer.device for answer in answers}),
            model_fingerprints={place: mark for answer in answers for place, mark in answer.model_fingerprints.items()},
            cache_bytes=least.free_bytes * CACHE_SHARE_OF_FREE_MEMORY,
        )

    async def encode(self, prompts: Sequence[Prompt]) -> Sequence[worker_pb2.EncodedPrompt]:
        request = worker_pb2.EncodeRequest(prompts_json=map(json.dumps, prompts))
        return (await self._lead.call(self._lead.worker.Encode, request)).prompts

    async def accumulate(self, update: Update) -> list[trainer_pb2.LossTotals]:
        groups = {group.index: group for group in needing_a_pass(update.groups, self._spec)}
        shares = zip(self._trainers, share_out([g.part for g in groups.values()], len(self._trainers)), strict=True)
        return await concurrently(accumulate(trainer, select(groups, share)) for trainer, share in shares if share)

    async def apply(
        self, update: Update, totals: Sequence[trainer_pb2.LossTotals], learning_rate_share: float
    ) -> Outcome:
        if not update.groups:
            return Outcome()
        request = trainer_pb2.ApplyRequest(denominator=update.denominator, learning_rate_share=learning_rate_share)
        answers = await concurrently(trainer.call(trainer.trainer.Apply, request) for trainer in self._trainers)
        return Outcome(totals, dict(answers[0].gradient_norms))

    async def publish(self, version: int) -> None:
        """Names the trainers' weights `version`, and brings every other worker to them."""
        request = trainer_pb2.PublishRequest(version=version)
        await concurrently(trainer.call(trainer.trainer.Publish, request) for trainer in self._trainers)
        others = [worker for worker in self.workers if Role.TRAINER not in worker.roles]
        sources = [self._trainers[index % len(self._trainers)].address for index in range(len(others))]
        await concurrently(
            worker.call(worker.weights.Pull, weights_pb2.PullRequest(source=source, version=version))
            for worker, source in zip(others, sources, strict=True)
        )

    async def take_trace(self, since: float) -> Trace:
        async def spans_of(worker: Peer) -> list[Span]:
            answer, now = await worker.call(worker.worker.TakeSpans, Empty()), time.perf_counter() - since
            return [
                Span(worker.name, Activity(span.activity), now - span.seconds_ago, span.seconds, Work(*span.work))
                for span in answer.spans
            ]

        spans = [span for spans in await concurrently(map(spans_of, self.workers)) for span in spans]
        return Trace([worker.name for worker in self.workers], self.hardware, spans)

    async def save_checkpoint(self, folder: Path) -> None:
        await self._lead.call(self._lead.trainer.SaveCheckpoint, trainer_pb2.Folder(path=str(folder)))

    async def load_checkpoint(self, folder: Path, step: int) -> None:
        request = trainer_pb2.Folder(path=str(folder))
        await concurrently(trainer.call(trainer.trainer.LoadCheckpoint, request) for trainer in self._trainers)
        await self.publish(version=step)

    async def export(self, folder: Path) -> None:
        await self._lead.call(self._lead.trainer.Export, trainer_pb2.Folder(path=str(folder)))

    async def _join_trainers(self) -> None:
        port = (await self._lead.call(self._lead.trainer.OpenRendezvous, Empty())).port
        host, replicas = host_of(self._lead.address), len(self._trainers)
        await concurrently(
            trainer.call(
                trainer.trainer.Join, trainer_pb2.JoinRequest(host=host, port=port, rank=rank, replicas=replicas)
            )
            for rank, trainer in enumerate(self._trainers)
        )
