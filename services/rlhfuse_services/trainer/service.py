"""The Trainer gRPC service."""

from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty

from rlhfuse.planning.program import PROGRAM_JSON
from rlhfuse.planning.work import Activity, one_pass
from rlhfuse_proto.v1 import trainer_pb2 as messages
from rlhfuse_proto.v1.trainer_pb2_grpc import TrainerServicer
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.trainer.export import Exporter
from rlhfuse_services.trainer.trainer import Trainer
from rlhfuse_services.wire.codec import decode_group


class TrainerService(TrainerServicer):
    def __init__(self, trainer: Trainer, exporter: Exporter, device: Device, make_room: Callable[[], None]) -> None:
        self._trainer, self._exporter, self._device, self._run = trainer, exporter, device, device.run
        self._make_room = make_room

    def Accumulate(
        self, request_iterator: Iterator[messages.Assignment], context: grpc.ServicerContext
    ) -> messages.LossTotals:
        groups, program = [], None
        for message in request_iterator:
            if message.HasField("group"):
                groups.append(decode_group(message.group))
            else:
                program = PROGRAM_JSON.validate_json(message.program_json)
        work = one_pass(group.part for group in groups)
        with self._device.timeline.recording(Activity.GRADIENT, work, not program):  # its tasks record themselves
            self._run(self._device.frozen.send_home)
            self._run(self._make_room)
            return messages.LossTotals(**vars(self._run(self._trainer.accumulate, groups, program)))

    def Apply(self, request: messages.ApplyRequest, context: grpc.ServicerContext) -> messages.ApplyResponse:
        self._run(self._make_room)
        norms = self._run(self._trainer.apply, request.denominator, request.learning_rate_share)
        return messages.ApplyResponse(gradient_norms=norms)

    def Publish(self, request: messages.PublishRequest, context: grpc.ServicerContext) -> Empty:
        self._run(self._trainer.publish, request.version)
        return Empty()

    def SaveCheckpoint(self, request: messages.Folder, context: grpc.ServicerContext) -> Empty:
        self._run(self._trainer.save_checkpoint, Path(request.path))
        return Empty()

    def LoadCheckpoint(self, request: messages.Folder, context: grpc.ServicerContext) -> Empty:
        self._run(self._make_room)
        self._run(self._trainer.load_checkpoint, Path(request.path))
        return Empty()

    def Export(self, request: messages.ExportRequest, context: grpc.ServicerContext) -> Empty:
        self._run(self._exporter.export, Path(request.checkpoint), Path(request.destination))
        return Empty()
