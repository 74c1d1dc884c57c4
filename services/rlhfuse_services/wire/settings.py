"""What both ends of a job's gRPC calls agree on."""

import os
from pathlib import Path

import grpc

from rlhfuse.cluster.names import TLS_NAME, TLS_VARIABLE
from rlhfuse.planning.topology import TOKEN_VARIABLE

TOKEN_KEY = "rlhfuse-token"
MAX_MESSAGE_BYTES = 256 << 20

OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # a user's http_proxy must not carry the job's own traffic
    ("grpc.so_reuseport", 0),  # or two jobs could be given one port
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.ssl_target_name_override", TLS_NAME),  # a peer is any holder of the job's key, at whatever address
)


def job_token() -> str:
    return os.environ[TOKEN_VARIABLE]


def credentials() -> tuple[tuple[str, str]]:
    return ((TOKEN_KEY, job_token()),)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _identity() -> tuple[bytes, bytes] | None:
    """The job's key and its certificate, which is also the only one that it trusts."""
    folder = os.environ.get(TLS_VARIABLE)
    return (Path(folder, "tls.key").read_bytes(), Path(folder, "tls.crt").read_bytes()) if folder else None


def listen(server: grpc.Server, address: str) -> int:
    if not (identity := _identity()):
        return server.add_insecure_port(address)
    return server.add_secure_port(address, grpc.ssl_server_credentials([identity], identity[1], True))


def _channel_credentials() -> grpc.ChannelCredentials | None:
    return grpc.ssl_channel_credentials(identity[1], *identity) if (identity := _identity()) else None


def connect(address: str) -> grpc.Channel:
    tls = _channel_credentials()
    return grpc.secure_channel(address, tls, OPTIONS) if tls else grpc.insecure_channel(address, OPTIONS)


def connect_async(address: str) -> grpc.aio.Channel:
    tls = _channel_credentials()
    return grpc.aio.secure_channel(address, tls, OPTIONS) if tls else grpc.aio.insecure_channel(address, OPTIONS)
