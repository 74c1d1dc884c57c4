"""A socket between the launcher and each of its processes. When the launcher's end closes, the process dies."""

import contextlib
import os
import signal
import socket
import threading

LIFELINE_VARIABLE = "RLHFUSE_LIFELINE"


class Lifeline:
    """The child's end."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=int(os.environ.pop(LIFELINE_VARIABLE)))
        self._socket.set_inheritable(False)
        threading.Thread(target=self._die_with_launcher, daemon=True).start()

    def report_port(self, port: int) -> None:
        self._socket.sendall(f"{port}\n".encode())

    def _die_with_launcher(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.recv(1)
        # The launcher made this process the leader of a group, which also holds whatever reward code has started.
        os.killpg(os.getpid(), signal.SIGKILL)
