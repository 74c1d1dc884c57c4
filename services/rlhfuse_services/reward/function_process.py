"""A user's reward function, in a process of its own.

There it has the main thread, which signals need; a hang can be ended; and a crash costs only the samples in hand.
"""

import asyncio
import contextlib
import multiprocessing
import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlhfuse.errors import UserError
from rlhfuse.planning.topology import TOKEN_VARIABLE
from rlhfuse.reward_function import Batches, RewardFunction, describe_failure
from rlhfuse.spec.rewards import PythonReward

_IMPORT_SECONDS = 600
_DIED = "the function's process died"


class FunctionProcess:
    def __init__(self, reward: PythonReward, field: str, columns: Collection[str]) -> None:
        self._timeout_seconds = reward.timeout_seconds
        self._sending, self._numbers = threading.Lock(), count()
        self._pending: dict[int, Future[Any]] = {}
        self.loss = ""
        """Why it takes no more calls."""
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, reward, field, list(columns)))
        self._process.start()
        theirs.close()
        importing = f"{field}.function: importing {reward.source}"
        if not self._connection.poll(_IMPORT_SECONDS):
            raise UserError(f"{importing} took more than {_IMPORT_SECONDS} s")
        try:
            self.is_per_sample, self.is_async = _unless_mistake(self._connection.recv())
        except EOFError:
            raise UserError(f"{importing} crashed Python") from None
        threading.Thread(target=self._read_answers, daemon=True).start()

    def call(self, batches: Batches) -> Sequence[float | None] | str:
        """The rewards, or why the call failed. Several threads may call at once."""
        number, answer = next(self._numbers), Future[Any]()
        self._pending[number] = answer
        if self.loss:
            return self.loss
        # From a thread, because a function that hangs reads no request, and a large one fills the pipe.
        threading.Thread(target=self._send, args=(number, batches), daemon=True).start()
        try:
            outcome: Sequence[float | None] | str = _unless_mistake(answer.result(self._timeout_seconds))
        except TimeoutError:
            outcome = self.loss = f"no answer within timeoutSeconds ({self._timeout_seconds:g})"
        return outcome

    def close(self) -> None:
        """Also ends what the function started, such as a program of the model's that never returns."""
        descendants = psutil.Process(self._process.pid).children(recursive=True) if self._process.is_alive() else []
        self._process.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()

    def _send(self, number: int, batches: Batches) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # the reader sees the death too
            self._connection.send((number, batches))

    def _read_answers(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, answer = self._connection.recv()
                self._pending.pop(number).set_result(answer)
        self.loss = self.loss or _DIED
        for waiting in list(self._pending.values()):
            waiting.set_result(_DIED)


def _unless_mistake(answer: Any) -> Any:
    if isinstance(answer, UserError):
        raise answer
    return answer


def _serve(connection: Connection, reward: PythonReward, field: str, columns: Collection[str]) -> None:
    os.environ.pop(TOKEN_VARIABLE, None)  # reward code often runs programs that the model wrote
    os.set_inheritable(connection.fileno(), False)  # or such a program would hide this process's death
    try:
        function = RewardFunction(reward, field, columns)
    except UserError as error:
        connection.send(error)
        return
    connection.send((function.is_per_sample, function.is_async))
    with contextlib.suppress(EOFError):
        if function.is_async:
            asyncio.run(_answer_together(connection, function, reward.source))
        while True:
            number, batches = connection.recv()
            try:
                connection.send((number, function(batches)))
            except BaseException as error:
                connection.send((number, _failure(error, reward.source)))


async def _answer_together(connection: Connection, function: RewardFunction, source: str) -> None:
    async def answer(number: int, batches: Batches) -> None:
        try:
            connection.send((number, await function.awaited(batches)))
        except BaseException as error:
            connection.send((number, _failure(error, source)))

    is_readable, calls = asyncio.Event(), set[asyncio.Task[None]]()
    asyncio.get_running_loop().add_reader(connection.fileno(), is_readable.set)
    while await is_readable.wait():
        is_readable.clear()
        if connection.poll():
            calls.add(call := asyncio.create_task(answer(*connection.recv())))
            call.add_done_callback(calls.discard)


def _failure(error: BaseException, source: str) -> UserError | str:
    return error if isinstance(error, UserError) else describe_failure(error, source).encode(errors="replace").decode()
