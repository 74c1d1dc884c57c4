"""The Weights gRPC service."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import grpc
import torch
from google.protobuf.empty_pb2 import Empty

from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity, Work
from rlhfuse_proto.v1.weights_pb2 import ModelVersion, PullRequest, WeightChunk
from rlhfuse_proto.v1.weights_pb2_grpc import WeightsServicer, WeightsStub
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.weights import broadcast
from rlhfuse_services.weights.chunks import from_chunk, to_chunks
from rlhfuse_services.weights.versioned import Copy, Versioned
from rlhfuse_services.wire.settings import connect, credentials


@dataclass
class WeightsService(WeightsServicer):
    device: Device
    trained: Mapping[str, Versioned[TokenModel]]
    copies: Mapping[str, Copy]
    broadcasts: Mapping[str, broadcast.Broadcast]

    def Fetch(self, request: ModelVersion, context: grpc.ServicerContext) -> Iterator[WeightChunk]:
        return to_chunks(self._own(request))

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Empty:
        streams = [self._fetched(source, request.wanted, context) for source in request.sources]
        self._receive(request.wanted, heapq.merge(*streams, key=lambda piece: piece.name))
        return Empty()

    def Broadcast(self, request: ModelVersion, context: grpc.ServicerContext) -> Empty:
        dtype = torch.bfloat16 if request.in_bfloat16 else torch.float32
        self._receive(request, self.broadcasts[request.model].exchange(self._own(request), dtype))
        return Empty()

    def _own(self, wanted: ModelVersion) -> list[Piece]:
        return self.trained[wanted.model].pieces(wanted.version) if self.trained else []

    def _receive(self, wanted: ModelVersion, pieces: Iterable[Piece]) -> None:
        if not (copy := self.copies.get(wanted.model)):  # it only sends
            self.device.run(deque, pieces, 0)
            return
        with self.device.timeline.recording(Activity.WEIGHTS, Work(1, copy.nbytes)):
            self.device.run(copy.receive, pieces, wanted.version)

    def _fetched(self, source: str, wanted: ModelVersion, context: grpc.ServicerContext) -> Iterator[Piece]:
        if not source:
            yield from self._own(wanted)
            return
        try:
            with connect(source) as channel:
                chunks = WeightsStub(channel).Fetch(wanted, timeout=context.time_remaining(), metadata=credentials())
                yield from map(from_chunk, chunks)
        except grpc.RpcError as error:
            raise JobError(f"fetching the {wanted.model} from {source} failed: {error.details()}") from None
