"""vLLM's process. It answers its worker's calls, one at a time, until the worker is gone."""

import contextlib
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from rlhfuse.errors import JobError, UserError
from rlhfuse_services.generation.vllm.process import receive, send
from rlhfuse_services.modeling.out_of_memory import SMALLER_BATCH


def serve(connection: Connection) -> None:
    core: Any = None
    while True:
        method, arguments = receive(connection)
        try:
            if not core:
                from rlhfuse_services.generation.vllm.core import Core

                core = Core(*arguments)
                answer = None
            else:
                answer = getattr(core, method)(*arguments)
        except JobError as error:
            answer = error
        except Exception as error:
            answer = _explained(error, has_started=bool(core))
        send(connection, answer)


def _explained(error: Exception, *, has_started: bool) -> JobError:
    if "out of memory" in str(error).lower():
        return JobError(f"out of memory in vLLM; {SMALLER_BATCH}, or set spec.data.maxPromptTokens ({error!s:.200})")
    if not has_started:
        cause = f"{type(error).__name__}: {error}"
        return UserError(f"spec.workers.generation.engine: vLLM did not start, and `torch` may do: {cause}")
    traceback.print_exception(error)
    return JobError(f"vLLM failed: {type(error).__name__}: {error}")


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
