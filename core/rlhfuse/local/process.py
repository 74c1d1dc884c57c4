"""One process of a local run, as the launcher sees it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from rlhfuse.errors import JobError
from rlhfuse.local.lifeline import LIFELINE_VARIABLE


class LocalProcess:
    def __init__(self, name: str, module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.name = name
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a random.py in the user's working folder must not shadow Python's own.
                [sys.executable, "-P", "-m", module, *arguments],
                env={**environment, LIFELINE_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the others in order
            )

    def send_input(self, text: str) -> None:
        assert self.process.stdin
        with self.process.stdin as stream:
            stream.write(text.encode())

    def read_port(self) -> int:
        with self._lifeline.makefile() as lines:
            line = lines.readline()
        if not line:
            raise JobError(self.describe_exit())
        return int(line)

    def describe_exit(self) -> str:
        status = self.process.wait()
        if status >= 0:
            return f"{self.name} exited with status {status}"
        hint = "; the machine may have run out of memory" if -status == signal.SIGKILL else ""
        return f"{self.name} was killed by {signal.Signals(-status).name}{hint}"

    def stop(self, grace_seconds: float = 0) -> None:
        try:
            if grace_seconds:
                self.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace_seconds)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._lifeline.close()
