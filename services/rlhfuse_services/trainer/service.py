"""The Trainer gRPC service."""

from collections.abc import Iterator
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty

from rlhfuse.planning.work import Activity, one_pass
from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_proto.v1 import trainer_pb2 as messages
from rlhfuse_proto.v1.trainer_pb2_grpc import TrainerServicer
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.trainer.backend import Backend
from rlhfuse_services.trainer.replicas import Replicas
from rlhfuse_services.wire.codec import decode_group


class TrainerService(TrainerServicer):
    def __init__(self, backend: Backend, replicas: Replicas, device: Device) -> None:
        self._backend, self._replicas, self._run = backend, replicas, device.run
        self._device = device

    def OpenRendezvous(self, request: Empty, context: grpc.ServicerContext) -> messages.Rendezvous:
        return messages.Rendezvous(port=self._replicas.open_rendezvous())

    def Join(self, request: messages.JoinRequest, context: grpc.ServicerContext) -> Empty:
        self._run(self._replicas.join, request.host, request.port, request.rank, request.replicas)
        return Empty()

    def Accumulate(
        self, request_iterator: Iterator[samples_pb2.Group], context: grpc.ServicerContext
    ) -> messages.LossTotals:
        groups = [decode_group(message) for message in request_iterator]
        with self._device.timeline.recording(Activity.GRADIENT, one_pass(group.part for group in groups)):
            self._run(self._device.frozen.send_home)
            return messages.LossTotals(**vars(self._run(self._backend.accumulate, groups)))

    def Apply(self, request: messages.ApplyRequest, context: grpc.ServicerContext) -> messages.ApplyResponse:
        norms = self._run(self._backend.apply, request.denominator, request.learning_rate_share)
        return messages.ApplyResponse(gradient_norms=norms)

    def Publish(self, request: messages.PublishRequest, context: grpc.ServicerContext) -> Empty:
        self._run(self._backend.publish, request.version)
        return Empty()

    def SaveCheckpoint(self, request: messages.Folder, context: grpc.ServicerContext) -> Empty:
        self._run(self._backend.save_checkpoint, Path(request.path))
        return Empty()

    def LoadCheckpoint(self, request: messages.Folder, context: grpc.ServicerContext) -> Empty:
        self._run(self._backend.load_checkpoint, Path(request.path))
        return Empty()

    def Export(self, request: messages.Folder, context: grpc.ServicerContext) -> Empty:
        self._run(self._backend.export, Path(request.path))
        return Empty()
