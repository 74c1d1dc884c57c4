"""A user's reward function, in a process of its own.

There it has the main thread, which signals need; a hang can be ended; and a crash costs only the samples in hand.
"""

import multiprocessing
import os
from collections.abc import Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any

from rlhfuse.errors import UserError
from rlhfuse.planning.topology import TOKEN_VARIABLE
from rlhfuse.reward_function import Completion, RewardFunction, describe_failure
from rlhfuse.spec.rewards import PythonReward
from rlhfuse_services.samples import Score


class PythonRewardSource:
    def __init__(self, reward: PythonReward, field: str, columns: Collection[str]) -> None:
        self._reward, self._field, self._columns = reward, field, list(columns)
        self._start()

    def score(self, completions: Sequence[Completion]) -> list[Score]:
        if self._gains_from_batches and len(completions) > 1:
            outcome = self._call(completions)
            if not isinstance(outcome, str):
                return outcome
        # One by one, so that whether a sample fails does not depend on what it was batched with.
        outcomes = [self._call([completion]) for completion in completions]
        return [Score(failure=outcome) if isinstance(outcome, str) else outcome[0] for outcome in outcomes]

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._reward, self._field, self._columns))
        self._process.start()
        theirs.close()
        try:
            self._gains_from_batches = self._receive()
        except EOFError:
            raise UserError(f"{self._field}.function: importing {self._reward.source} crashed Python") from None

    def _receive(self) -> Any:
        answer = self._connection.recv()
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _call(self, batch: Sequence[Completion]) -> list[Score] | str:
        """The scores, or why the call failed."""
        try:
            self._connection.send(batch)
            if self._connection.poll(self._reward.timeout_seconds):
                answer = self._receive()
                return answer if isinstance(answer, str) else [Score(value) for value in answer]
            failure = f"no answer within timeoutSeconds ({self._reward.timeout_seconds:g})"
        except (EOFError, ConnectionError):
            failure = "the function's process died"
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
    connection.send(function.gains_from_batches)
    while True:
        try:
            batch = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(batch))
        except UserError as error:
            connection.send(error)
        except BaseException as error:
            connection.send(describe_failure(error, reward.source).encode(errors="replace").decode())
