"""Generation and scoring. A finished group joins one queue, from which any worker that is free takes scoring."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from rlhfuse.errors import JobError
from rlhfuse.planning.batching import balance
from rlhfuse.planning.topology import Role
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.generation_pb2 import GenerateRequest
from rlhfuse_services.coordinator.fleet import Fleet, concurrently
from rlhfuse_services.coordinator.metrics import StepMetrics
from rlhfuse_services.samples import Group
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.peer import Peer


async def roll_out(
    fleet: Fleet, prompts: Sequence[Group], spec: JobSpec, step: int, metrics: StepMetrics
) -> list[Group]:
    generators, scorers = fleet.having(Role.GENERATION), fleet.having(Role.REWARD)
    rollout = _Rollout(prompts, spec, step, len(scorers))
    shares = balance(prompts, lambda group: group.tokens + spec.sampling.max_new_tokens, len(generators))
    began = time.perf_counter()
    await concurrently(
        [
            *(rollout.generate(worker, share) for worker, share in zip(generators, shares, strict=True) if share),
            *map(rollout.score, scorers),
        ]
    )
    metrics.stage_seconds["generation"] += rollout.generation_ended - began
    metrics.stage_seconds["scoring"] += time.perf_counter() - rollout.generation_ended
    return sorted(rollout.scored, key=lambda group: group.index)


class _Rollout:
    def __init__(self, prompts: Sequence[Group], spec: JobSpec, step: int, scorers: int) -> None:
        self._spec, self._step = spec, step
        self._unfinished = {group.index: group for group in prompts}
        self._decoding: set[Peer] = set()
        self._queue: list[Group] = []
        self._changed = asyncio.Condition()
        self._fair_share = -(-len(prompts) // scorers)
        self.scored: list[Group] = []
        self.generation_ended = 0.0

    async def generate(self, worker: Peer, share: Sequence[Group]) -> None:
        self._decoding.add(worker)
        requests = (
            GenerateRequest(
                group=encode_group(replace(group, row_json="")), step=self._step, weight_version=self._step - 1
            )
            for group in share
        )
        async for message in worker.stream(worker.generation.Generate, requests):
            group = self._unfinished[message.index]
            group.samples += decode_group(message).samples
            if len(group.samples) == self._spec.algorithm.group_size:
                group.samples.sort(key=lambda sample: sample.member)
                self._queue.append(self._unfinished.pop(group.index))
                await self._notify()
        if any(group.index in self._unfinished for group in share):
            raise JobError(f"{worker.name} ended generation with samples missing")
        self._decoding.remove(worker)
        self.generation_ended = time.perf_counter()
        await self._notify()

    async def score(self, worker: Peer) -> None:
        while groups := await self._take(worker):
            async for message in worker.stream(worker.reward.ScoreGroups, map(encode_group, groups)):
                self.scored.append(decode_group(message))

    async def _take(self, worker: Peer) -> list[Group]:
        """Waits for groups that this worker may score. Returns none when no more will come."""

        def may_go_on() -> bool:
            is_free = worker not in self._decoding if self._spec.fusion.inter_stage else not self._decoding
            return is_free and bool(self._queue or not self._unfinished)

        async with self._changed:
            await self._changed.wait_for(may_go_on)
            taken, self._queue = self._queue[: self._fair_share], self._queue[self._fair_share :]
            return sorted(taken, key=lambda group: group.index)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
