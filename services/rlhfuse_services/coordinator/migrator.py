"""Carries out a move: it lifts a worker's samples, and has each destination adopt its share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from google.protobuf.empty_pb2 import Empty

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.migration import Move, mechanism_for
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.migration_pb2 import AdoptRequest
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.samples import Group
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.peer import Peer


@dataclass
class Migrations:
    migrated_samples: int = 0
    migrated_kv_bytes: int = 0
    migration_fallbacks: int = 0


@dataclass
class Migrator:
    spec: JobSpec
    workers: Sequence[Peer]
    costs: Costs
    groups: Mapping[int, Group]
    step: int
    counts: Migrations

    async def move(self, move: Move, then: Callable[[int], object]) -> None:
        """`then` is told of each destination as it has adopted its samples."""
        source, shares = self.workers[move.source], dict[int, list[Group]]()
        # Samples may have finished since the move was planned, so the source says what there is to move.
        async for message in source.stream(source.migration.Lift, Empty()):
            tail = replace(decode_group(message), prompt_ids=self.groups[message.index].prompt_ids)
            shares.setdefault(move.destinations[tail.index], []).append(tail)

        async def hand_over(destination: int) -> None:
            await self._adopt(source, self.workers[destination], shares[destination])
            then(destination)

        await concurrently(map(hand_over, shares))
        await source.call(source.migration.Release, Empty())

    async def _adopt(self, source: Peer, destination: Peer, tails: Sequence[Group]) -> None:
        by_cache = mechanism_for([tail.part for tail in tails], self.spec, self.costs) == "kvCache"
        request = AdoptRequest(
            groups=map(encode_group, tails),
            step=self.step,
            weight_version=self.step - 1,
            cache_source=source.address if by_cache else "",
        )
        receipt = await destination.call(destination.migration.Adopt, request)
        self.counts.migrated_samples += sum(len(tail.samples) for tail in tails)
        self.counts.migrated_kv_bytes += receipt.cache_bytes
        self.counts.migration_fallbacks += receipt.fallbacks
        if receipt.failure:
            fallen = f"{receipt.fallbacks} sample(s) went from {source.name} to {destination.name} as tokens"
            print(f"step {self.step}: {fallen}, as their caches did not arrive: {receipt.failure}", file=sys.stderr)
