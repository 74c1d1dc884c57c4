"""Waits for a job's worker pods. The operator's start-up deadline bounds the wait."""

import asyncio
import socket
import time

from rlhfuse.cluster.names import WORKER_PORT
from rlhfuse.cluster.report import Standing
from rlhfuse.planning.topology import plan_workers
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.wire.settings import join_address

_RETRY_SECONDS, _SILENT_SECONDS = 0.5, 10


async def find_workers(spec: JobSpec, hosts: str, progress: Progress) -> list[str]:
    """Their addresses, so that a run of days never again depends on DNS."""
    plans = plan_workers(spec.workers)
    return await concurrently(_find(hosts.format(p.replica), WORKER_PORT + p.local_rank, progress) for p in plans)


async def _find(host: str, port: int, progress: Progress) -> str:
    began = time.monotonic()
    while True:
        try:
            address = await asyncio.to_thread(_listening_address, host, port)
        except OSError as error:
            if time.monotonic() - began > _SILENT_SECONDS:
                progress.standing = Standing(unreachable=f"{host}: {error}")
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            progress.standing = Standing()
            return address


def _listening_address(host: str, port: int) -> str:
    with socket.create_connection((host, port), timeout=3) as connection:
        return join_address(connection.getpeername()[0], port)
