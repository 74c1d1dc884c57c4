"""A user's reward function, in a process of its own.

There it has the main thread, which signals need; a hang can be ended; and a crash costs only the samples in hand.
"""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlhfuse.errors import UserError
from rlhfuse.planning.topology import TOKEN_VARIABLE
from rlhfuse.reward_function import Completion, RewardFunction, describe_failure
from rlhfuse.spec.rewards import PythonReward
from rlhfuse_services.samples import Score

_IMPORT_SECONDS = 600


class PythonRewardSource:
    def __init__(self, reward: PythonReward, field: str, columns: Collection[str]) -> None:
        self._reward, self._field, self._columns = reward, field, list(columns)
        self._start()

    def score(self, groups: Sequence[Sequence[Completion]]) -> list[Score]:
        """A batch is always one group, so that what a function sees does not depend on the layout."""
        batches = [[completion] for group in groups for completion in group] if self._is_per_sample else groups
        if self._is_async and len(batches) > 1 and not isinstance(outcome := self._call(batches), str):
            return outcome
        return [score for batch in batches for score in self._score_batch(batch)]

    def _score_batch(self, batch: Sequence[Completion]) -> list[Score]:
        outcome = self._call([batch])
        if not isinstance(outcome, str):
            return outcome
        if len(batch) == 1:
            return [Score(failure=outcome)]
        return [score for completion in batch for score in self._score_batch([completion])]

    def close(self) -> None:
        """Also ends what the function started, such as a program of the model's that never returns."""
        descendants = psutil.Process(self._process.pid).children(recursive=True) if self._process.is_alive() else []
        self._process.kill()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()
        self._connection.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._reward, self._field, self._columns))
        self._process.start()
        theirs.close()
        importing = f"{self._field}.function: importing {self._reward.source}"
        if not self._connection.poll(_IMPORT_SECONDS):
            raise UserError(f"{importing} took more than {_IMPORT_SECONDS} s")
        try:
            self._is_per_sample, self._is_async = self._receive()
        except EOFError:
            raise UserError(f"{importing} crashed Python") from None

    def _receive(self) -> Any:
        answer = self._connection.recv()
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _call(self, batches: Sequence[Sequence[Completion]]) -> list[Score] | str:
        """The scores, or why the call failed."""
        try:
            self._connection.send(batches)
            if self._connection.poll(self._reward.timeout_seconds):
                answer = self._receive()
                return answer if isinstance(answer, str) else [Score(value) for value in answer]
            failure = f"no answer within timeoutSeconds ({self._reward.timeout_seconds:g})"
        except (EOFError, ConnectionError):
            failure = "the function's process died"
        print(f"{self._field}.function: {failure}; starting it again", file=sys.stderr)  # the step may take long yet
        self.close()
        self._start()
        return failure


def _serve(connection: Connection, reward: PythonReward, field: str, columns: Collection[str]) -> None:
    os.environ.pop(TOKEN_VARIABLE, None)  # reward code often runs programs that the model wrote
    os.set_inheritable(connection.fileno(), False)  # or such a program would hide this process's death
    try:
        function = RewardFunction(reward, field, columns)
    except UserError as error:
        connection.send(error)
        return
    connection.send((function.is_per_sample, function.is_async))
    while True:
        try:
            batches = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(batches))
        except UserError as error:
            connection.send(error)
        except BaseException as error:
            connection.send(describe_failure(error, reward.source).encode(errors="replace").decode())
