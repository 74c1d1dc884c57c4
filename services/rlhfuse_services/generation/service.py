"""The Generation gRPC service."""

import threading
from collections.abc import Iterator

import grpc

from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_proto.v1.generation_pb2 import GenerateRequest
from rlhfuse_proto.v1.generation_pb2_grpc import GenerationServicer
from rlhfuse_services.generation.engine import Engine
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.samples import Group
from rlhfuse_services.wire.codec import decode_group, encode_group


class GenerationService(GenerationServicer):
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self._in_use = threading.Lock()

    def Generate(
        self, request_iterator: Iterator[GenerateRequest], context: grpc.ServicerContext
    ) -> Iterator[samples_pb2.Group]:
        engine, run = self._engine, self._device.run
        with self._in_use:
            try:
                for request in request_iterator:
                    engine.submit([decode_group(request.group)], request.step, request.weight_version)
                # A turn on the device is one token, so that other work can come between.
                while not engine.is_idle and context.is_active():
                    for group, sample in run(engine.advance):
                        yield encode_group(Group(group.index, group.prompt_index, group.prompt_ids[:0], "", [sample]))
            finally:
                run(engine.clear)
