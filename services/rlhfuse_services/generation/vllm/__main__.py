"""vLLM's process. It answers its worker's calls, one at a time, until the worker is gone."""

import contextlib
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from rlhfuse.errors import JobError
from rlhfuse_services.generation.vllm.process import receive, send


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
        except Exception as error:
            if core and not isinstance(error, JobError):
                traceback.print_exc()
            answer = JobError(f"{type(error).__name__}: {error}" if not isinstance(error, JobError) else str(error))
        send(connection, answer)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
