"""The Worker gRPC service. It answers health checks from the first moment, before torch is imported."""

import gc
import importlib
import json
import time
from importlib.util import find_spec
from typing import TYPE_CHECKING

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc_health.v1 import health, health_pb2_grpc

from rlhfuse.errors import JobError
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1 import worker_pb2 as messages
from rlhfuse_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from rlhfuse_services.wire.codec import encode_ids
from rlhfuse_services.wire.server import create_server
from rlhfuse_services.wire.settings import job_token, join_address, listen

if TYPE_CHECKING:
    from rlhfuse_services.worker.assembly import Assembly

_ASSEMBLY = "rlhfuse_services.worker.assembly"


class Host(WorkerServicer):
    def __init__(self, listen_host: str, port: int, local_index: int, local_count: int) -> None:
        self._listen_host, self._place = listen_host, (local_index, local_count)
        self._assembly: Assembly | None = None
        self._server = create_server(job_token())
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        add_WorkerServicer_to_server(self, self._server)
        self.port = listen(self._server, join_address(listen_host, port))
        self._server.start()

    def serve(self) -> None:
        importlib.import_module(_ASSEMBLY)  # while the coordinator checks the data
        self._server.wait_for_termination()

    def Prepare(self, request: Empty, context: grpc.ServicerContext) -> messages.PrepareResponse:
        importlib.import_module(_ASSEMBLY)  # waits for the import that `serve` began: torch's is not thread-safe
        from rlhfuse_services.modeling.device import Device
        from rlhfuse_services.modeling.links import gpu_identity

        self._device = device = Device.pick(*self._place)
        return messages.PrepareResponse(
            device=str(device.place),
            memory_bytes=device.free_bytes(),
            element_bytes=device.dtype.itemsize,
            gpu_uuid=gpu_identity(device),
            has_vllm=bool(find_spec("vllm")),
        )

    def OpenRendezvous(self, request: Empty, context: grpc.ServicerContext) -> messages.Rendezvous:
        from rlhfuse_services.modeling.links import open_rendezvous

        self._rendezvous = open_rendezvous(self._listen_host)
        return messages.Rendezvous(port=self._rendezvous.port)

    def Start(self, request: messages.StartRequest, context: grpc.ServicerContext) -> messages.StartResponse:
        from rlhfuse_services.worker.assembly import Assembly

        assembly = Assembly(JobSpec.model_validate_json(request.spec_json), self._device)
        assembly.device.run(assembly.add_services, self._server, request)
        self._assembly = assembly
        # Or each full collection would go through all that torch and transformers have imported, for a quarter second.
        gc.collect()
        gc.freeze()
        return messages.StartResponse(
            context_window=assembly.models.context_window,
            model_fingerprints=assembly.models.fingerprints,
            activation_bytes=assembly.activation_bytes,
            cache_bytes=assembly.cache_bytes,
            has_async_function=assembly.has_async_function,
        )

    def Encode(self, request: messages.EncodeRequest, context: grpc.ServicerContext) -> messages.EncodeResponse:
        assembly, response = self._started(), messages.EncodeResponse()
        for prompt in request.prompts_json:
            try:
                response.prompts.add(ids=encode_ids(assembly.models.encode_prompt(json.loads(prompt))))
            except Exception as error:  # a chat template is a program, and may raise anything
                response.prompts.add(failure=str(error)[:500] or type(error).__name__)
        return response

    def TakeSpans(self, request: Empty, context: grpc.ServicerContext) -> messages.Spans:
        spans, now = self._started().device.timeline.take(), time.perf_counter()
        return messages.Spans(
            spans=[
                messages.Span(
                    activity=span.activity, seconds_ago=now - span.start, seconds=span.seconds, work=span.work
                )
                for span in spans
            ]
        )

    def _started(self) -> "Assembly":
        if not self._assembly:
            raise JobError("the worker has not been started")
        return self._assembly
