"""The worker's end of its vLLM process."""

import os
import pickle
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from rlhfuse.errors import JobError
from rlhfuse.planning.topology import TOKEN_VARIABLE

_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # Or it finds its address by aiming a socket at a public one. Its ranks are all on this machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}


def send(connection: Connection, message: Any) -> None:
    """By value: torch's own way for a Connection goes through /dev/shm, which is often small."""
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


class VllmProcess:
    def __init__(self) -> None:
        """The first call makes its `Core`, and later ones are that one's methods."""
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), str(theirs.fileno())],
                env=_QUIET | inherited | _FIXED,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            send(self._connection, (method, arguments))
            answer = receive(self._connection)
        except (EOFError, ConnectionError):
            raise JobError(f"vLLM's process ended with status {self._process.wait()}") from None
        if isinstance(answer, JobError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
