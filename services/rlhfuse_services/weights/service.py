"""The Weights gRPC service."""

from collections.abc import Iterable, Iterator, Mapping

import grpc
from google.protobuf.empty_pb2 import Empty

from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity, Work
from rlhfuse_proto.v1.weights_pb2 import FetchRequest, PullRequest, WeightChunk
from rlhfuse_proto.v1.weights_pb2_grpc import WeightsServicer, WeightsStub
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.settings import connect, credentials

Models = Mapping[str, Versioned[TokenModel]]


class WeightsService(WeightsServicer):
    def __init__(self, trained: Models, copies: Models) -> None:
        self._trained, self._copies = trained, copies

    def Fetch(self, request: FetchRequest, context: grpc.ServicerContext) -> Iterator[WeightChunk]:
        return self._trained[request.model].send(request.version)

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Empty:
        weights, wanted = self._copies[request.model], FetchRequest(model=request.model, version=request.version)
        device = weights.model.device
        with device.timeline.recording(Activity.WEIGHTS, Work(1, weights.nbytes)):
            device.run(weights.receive, self._gathered(request.sources, wanted, context), request.version)
        return Empty()

    def _gathered(
        self, sources: Iterable[str], wanted: FetchRequest, context: grpc.ServicerContext
    ) -> Iterator[WeightChunk]:
        for source in sources:
            if not source:
                yield from self.Fetch(wanted, context)
                continue
            try:
                with connect(source) as channel:
                    yield from WeightsStub(channel).Fetch(
                        wanted, timeout=context.time_remaining(), metadata=credentials()
                    )
            except grpc.RpcError as error:
                raise JobError(f"fetching the {wanted.model} from {source} failed: {error.details()}") from None
