"""The Weights gRPC service."""

from collections.abc import Iterator, Sequence

import grpc
from google.protobuf.empty_pb2 import Empty

from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity, Work
from rlhfuse_proto.v1.weights_pb2 import FetchRequest, PullRequest, WeightChunk
from rlhfuse_proto.v1.weights_pb2_grpc import WeightsServicer, WeightsStub
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.settings import connect, credentials


class WeightsService(WeightsServicer):
    def __init__(self, models: Sequence[Versioned[TokenModel]]) -> None:
        self._models = {weights.name: weights for weights in models}

    def Fetch(self, request: FetchRequest, context: grpc.ServicerContext) -> Iterator[WeightChunk]:
        return self._models[request.model].send(request.version)

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Empty:
        with connect(request.source) as channel:
            for name, weights in self._models.items():
                wanted = FetchRequest(model=name, version=request.version)
                chunks = WeightsStub(channel).Fetch(wanted, timeout=context.time_remaining(), metadata=credentials())
                try:
                    with weights.model.device.timeline.recording(Activity.WEIGHTS, Work(1, weights.nbytes)):
                        weights.model.device.run(weights.receive, chunks, request.version)
                except grpc.RpcError as error:
                    raise JobError(f"fetching the {name} from {request.source} failed: {error.details()}") from None
        return Empty()
