"""The Generation gRPC service."""

import threading
from collections.abc import Iterator

import grpc

from rlhfuse_proto.v1.generation_pb2 import Finished, GenerateRequest
from rlhfuse_proto.v1.generation_pb2_grpc import GenerationServicer
from rlhfuse_services.generation.engine import Engine
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.samples import Group
from rlhfuse_services.wire.codec import decode_group, encode_group


class GenerationService(GenerationServicer):
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self._decoding = threading.Lock()

    def Generate(
        self, request_iterator: Iterator[GenerateRequest], context: grpc.ServicerContext
    ) -> Iterator[Finished]:
        engine, run = self._engine, self._device.run
        for request in request_iterator:
            run(engine.submit, [decode_group(request.group)], request.step, request.weight_version)
        yield Finished()
        with self._decoding:
            # A turn on the device is a few tokens at most, so that a migration can come between.
            while not engine.is_idle and context.is_active():
                if finished := run(engine.advance):
                    alone = (Group(g.index, g.prompt_index, g.prompt_ids[:0], "", [sample]) for g, sample in finished)
                    yield Finished(groups=map(encode_group, alone))
