"""A gRPC server that answers only the job's own processes, and returns a JobError as its message."""

import hmac
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from rlhfuse.errors import JobError, UserError
from rlhfuse.spec.workers import MAX_REPLICAS
from rlhfuse_services.wire.settings import OPTIONS, TOKEN_KEY

_OPEN_TO_ALL = "/grpc.health.v1.Health/Check"
_LONGEST_MESSAGE = 1500  # status details travel in a header


def create_server(token: str) -> grpc.Server:
    # Threads start on demand. There must be one left for a health check when every other worker is fetching weights.
    threads = ThreadPoolExecutor(2 * MAX_REPLICAS + 8)
    return grpc.server(threads, interceptors=[_Guard(token)], options=OPTIONS)


class _Guard(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails) -> Any:
        offered = str(dict(handler_call_details.invocation_metadata).get(TOKEN_KEY, ""))
        if handler_call_details.method != _OPEN_TO_ALL and not hmac.compare_digest(offered.encode(), self._token):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        kind = "_".join(
            "stream" if is_on else "unary" for is_on in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        def answer(request: Any, context: grpc.ServicerContext) -> Any:
            with _errors_as_status(context):
                return behaviour(request, context)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with _errors_as_status(context):
                yield from behaviour(request, context)

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            stream if handler.response_streaming else answer, handler.request_deserializer, handler.response_serializer
        )


def _refuse(_: Any, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call needs the job's token")


@contextmanager
def _errors_as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        code = grpc.StatusCode.INVALID_ARGUMENT if isinstance(error, UserError) else grpc.StatusCode.FAILED_PRECONDITION
        context.abort(code, str(error)[:_LONGEST_MESSAGE])
    except Exception as error:
        if context.is_active():
            traceback.print_exc()
        context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE])
