"""The worker's end of its vLLM process."""

import math
import os
import pickle
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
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
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it takes no seeds
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}


def send(connection: Connection, message: Any) -> None:
    """By value: torch's own way for a Connection goes through /dev/shm, which is often small."""
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


def can_share_gpu_memory() -> bool:
    """Expandable segments pass between processes by a system call that containers forbid."""
    return not any("expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)


class VllmProcess:
    def __init__(self, first_gpu: int) -> None:
        """The first call makes its `Core`, and later ones are that one's methods."""
        ours, theirs = socket.socketpair()
        withheld = (TOKEN_VARIABLE, *_ALLOCATOR_VARIABLES)  # vLLM refuses a KV connector beside expandable segments
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        # Its compiled kernels have their GPU's number built in, and its cache's key leaves that out.
        caches = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm"), f"gpu-{first_gpu}").expanduser()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), str(theirs.fileno())],
                env=_QUIET | inherited | _FIXED | {"VLLM_CACHE_ROOT": str(caches)},
                pass_fds=[theirs.fileno()],
            )
        self._socket, self._connection = ours, Connection(os.dup(ours.fileno()))

    def expect_answers_within(self, seconds: float) -> None:
        """Its worker would pass its health checks while it waits for a vLLM that hangs."""
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(seconds), 0))

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            send(self._connection, (method, arguments))
            answer = receive(self._connection)
        except BlockingIOError:
            self._process.kill()
            raise JobError("vLLM stopped answering; spec.workers.healthDeadlineSeconds sets the wait") from None
        except (EOFError, ConnectionError):
            raise JobError(f"vLLM's process ended with status {self._process.wait()}") from None
        if isinstance(answer, JobError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        self._socket.close()
        self._process.wait()
