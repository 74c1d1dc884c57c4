"""Runs one pass at a time for each job, a few jobs at once, and folds a burst of changes into one pass.

kopf's own timers would do the waiting, but they put a finalizer on every job, which then cannot be deleted while the
operator is down.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from rlhfuse_operator.job import JobKey

log = logging.getLogger(__name__)

PARALLEL_JOBS = 8
_LEAST_GAP_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self, reconcile: Callable[[JobKey], Awaitable[float | None]]) -> None:
        self._reconcile = reconcile
        self._turns = asyncio.Semaphore(PARALLEL_JOBS)
        self._jobs: dict[JobKey, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def poke(self, key: JobKey) -> None:
        if key not in self._jobs:
            poked = asyncio.Event()
            self._jobs[key] = poked, asyncio.create_task(self._serve(key, poked))
        self._jobs[key][0].set()

    def stop(self) -> None:
        for _, task in self._jobs.values():
            task.cancel()

    async def _serve(self, key: JobKey, poked: asyncio.Event) -> None:
        retry_seconds = 1
        while True:
            try:
                async with self._turns:
                    poked.clear()
                    wait = await self._reconcile(key)
                retry_seconds = 1
            except Exception:
                log.exception("%s/%s: trying again in %d s", *key, retry_seconds)
                wait, retry_seconds = retry_seconds, min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
            await asyncio.sleep(_LEAST_GAP_SECONDS)
            if wait is None and not poked.is_set():
                del self._jobs[key]
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(poked.wait(), wait)
