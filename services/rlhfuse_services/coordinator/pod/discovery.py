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
    return await concurrently(_find(hosts.format(plan.name), progress) for plan in plan_workers(spec.workers))


async def _find(host: str, progress: Progress) -> str:
    began = time.monotonic()
    while True:
        try:
            address = await asyncio.to_thread(_listening_address, host)
        except OSError as error:
            if time.monotonic() - began > _SILENT_SECONDS:
                progress.standing = Standing(unreachable=f"{host}: {error}")
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            progress.standing = Standing()
            return address


def _listening_address(host: str) -> str:
    with socket.create_connection((host, WORKER_PORT), timeout=3) as connection:
        return join_address(connection.getpeername()[0], WORKER_PORT)
