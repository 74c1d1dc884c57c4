"""Work that runs together. The first failure cancels the rest, and is raised as it is."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


@asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def concurrently(
    work: Iterable[Coroutine[Any, Any, Result]], watching: Iterable[Coroutine[Any, Any, None]] = ()
) -> list[Result]:
    """A watch runs for as long as the work does."""
    async with together() as group:
        watches = [group.create_task(watch) for watch in watching]
        tasks = [group.create_task(part) for part in work]
        if watches:
            await asyncio.wait(tasks)
        for watch in watches:
            watch.cancel()
    return [task.result() for task in tasks]
