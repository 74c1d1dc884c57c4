"""What both ends of a job's gRPC calls agree on."""

import os

from rlhfuse.planning.topology import TOKEN_VARIABLE

TOKEN_KEY = "rlhfuse-token"
MAX_MESSAGE_BYTES = 256 << 20

OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # a user's http_proxy must not carry the job's own traffic
    ("grpc.so_reuseport", 0),  # or two jobs could be given one port
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


def job_token() -> str:
    return os.environ[TOKEN_VARIABLE]


def credentials() -> tuple[tuple[str, str]]:
    return ((TOKEN_KEY, job_token()),)
