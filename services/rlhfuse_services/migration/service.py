"""The Migration gRPC service. Transfers run on gRPC's threads, so the device goes on decoding meanwhile."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import grpc
from google.protobuf.empty_pb2 import Empty

from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity, Work
from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_proto.v1.migration_pb2 import AdoptRequest, CacheChunk, FetchCachesRequest, Receipt
from rlhfuse_proto.v1.migration_pb2_grpc import MigrationServicer, MigrationStub
from rlhfuse_services.migration.chunks import BadTransfer, Stamp, receive, send
from rlhfuse_services.migration.tail import Layers, Lifted, Migrating, Tail
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.samples import Group
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.settings import connect, credentials

_SLOWEST_BYTES_PER_SECOND = 10e6


class MigrationService(MigrationServicer):
    def __init__(self, engine: Migrating, device: Device, patience_seconds: float) -> None:
        self._engine, self._device, self._patience_seconds = engine, device, patience_seconds
        self._lifted = Lifted([], 0, 0)

    def Lift(self, request: Empty, context: grpc.ServicerContext) -> Iterator[samples_pb2.Group]:
        self._lifted = self._device.run(self._engine.lift)
        groups = [tail.group for tail in self._lifted.tails]
        return (encode_group(replace(group, prompt_ids=group.prompt_ids[:0])) for group in groups)

    def FetchCaches(self, request: FetchCachesRequest, context: grpc.ServicerContext) -> Iterator[CacheChunk]:
        tails, step, weight_version = self._lifted
        held = {tail.group.index: tail for tail in tails}
        for index in request.groups:
            if index not in held:
                raise JobError(f"the source holds no cache of group {index}")
            yield from send(held[index], Stamp(step, weight_version, self._engine.cache_layout))

    def Release(self, request: Empty, context: grpc.ServicerContext) -> Empty:
        self._lifted = Lifted([], 0, 0)
        return Empty()

    def Adopt(self, request: AdoptRequest, context: grpc.ServicerContext) -> Receipt:
        groups = [decode_group(message) for message in request.groups]
        stamp = Stamp(request.step, request.weight_version, self._engine.cache_layout)
        # A group that was still waiting for its first token has no cache.
        wanted = [group for group in groups if request.cache_source and any(s.length for s in group.samples)]
        caches, failure = self._fetch(request.cache_source, wanted, stamp) if wanted else ({}, "")
        tails = [Tail(group, caches.get(group, ())) for group in groups]
        self._device.run(self._engine.adopt, Lifted(tails, request.step, request.weight_version))
        fallbacks = sum(len(group.samples) for group in wanted if group not in caches)
        return Receipt(
            cache_bytes=_size([group for group in caches if caches[group]], stamp), fallbacks=fallbacks, failure=failure
        )

    def _fetch(self, source: str, groups: Sequence[Group], stamp: Stamp) -> tuple[dict[Group, list[Layers]], str]:
        """The caches that arrived whole, and why the rest did not."""
        caches, began, size = {}, time.perf_counter(), _size(groups, stamp)
        request = FetchCachesRequest(groups=[group.index for group in groups])
        try:
            with connect(source) as channel:
                timeout = self._patience_seconds + size / _SLOWEST_BYTES_PER_SECOND
                chunks = MigrationStub(channel).FetchCaches(request, timeout=timeout, metadata=credentials())
                for group in groups:
                    caches[group] = receive(chunks, group, stamp)
        except BadTransfer as error:
            return caches, str(error)
        except grpc.RpcError as error:
            return caches, error.details() or error.code().name
        self._device.timeline.add(Activity.CACHE, began, Work(1, size))
        return caches, ""


def _size(groups: Sequence[Group], stamp: Stamp) -> int:
    return stamp.layout.block_bytes * sum(sum(stamp.layout.sequence_blocks(group)) for group in groups)
