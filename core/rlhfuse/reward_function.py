"""Loads a user's reward function and calls it the way TRL or verl would."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhfuse.data.rows import Prompt
from rlhfuse.errors import UserError, suggest
from rlhfuse.redaction import redact
from rlhfuse.spec.rewards import PythonReward

_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_GROUND_TRUTH_COLUMNS = {"reward_model", "ground_truth", "answer"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Completion:
    """A sample as rewards see it."""

    prompt: Prompt
    columns: dict[str, Any]
    text: str
    token_ids: list[int]
    gap: str = ""
    """What stands between the prompt and the text when they are joined."""

    @property
    def reply(self) -> Prompt:
        """The completion in the prompt's form: text after text, a message after messages."""
        return self.text if isinstance(self.prompt, str) else [{"role": "assistant", "content": self.text}]


Batches = Sequence[Sequence[Completion]]


class RewardFunction:
    def __init__(self, reward: PythonReward, field: str, columns: Collection[str]) -> None:
        self._name = f"{field}.function: {reward.default_name}"
        self._function = _load_function(reward, f"{field}.function")
        self._columns = columns
        try:
            self._parameters = inspect.signature(self._function).parameters
        except ValueError:
            raise UserError(f"{self._name} has no signature to say which arguments it takes") from None
        self.is_async = inspect.iscoroutinefunction(self._function)
        self.is_per_sample = "solution_str" in self._parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        self._loop = asyncio.Runner()  # one loop for all calls, since clients bind to the loop that first used them
        self._check_signature([*_VERL_ARGUMENTS] if self.is_per_sample else [*_TRL_ARGUMENTS, *columns])
        if self.is_per_sample and "ground_truth" in self._parameters and not _GROUND_TRUTH_COLUMNS & set(columns):
            sources = ", ".join(sorted(_GROUND_TRUTH_COLUMNS))
            print(f"{self._name} gets None as ground_truth: the data has none of {sources}", file=sys.stderr)

    def __call__(self, batches: Batches) -> list[float | None]:
        """One call for each batch, or for each sample. An async function's calls run together."""
        results = self._call_all(batches)
        return self._rewards(self._loop.run(_gather(results)) if inspect.isawaitable(results[0]) else results, batches)

    async def awaited(self, batches: Batches) -> list[float | None]:
        return self._rewards(await _gather(self._call_all(batches)), batches)

    def _rewards(self, results: Sequence[Any], batches: Batches) -> list[float | None]:
        if self.is_per_sample:
            return [self._number(r["score"] if isinstance(r, dict) and "score" in r else r) for r in results]
        answers = zip(results, batches, strict=True)
        return [number for answer, batch in answers for number in self._numbers(answer, len(batch))]

    def _numbers(self, answer: Any, expected: int) -> list[float | None]:
        answer = answer.tolist() if hasattr(answer, "tolist") else answer
        if not isinstance(answer, list | tuple):
            raise UserError(f"{self._name} should return a list of rewards, and returned {answer!r:.80}")
        if len(answer) != expected:
            raise UserError(f"{self._name} returned a list of length {len(answer)} for {expected} completions")
        return [self._number(value) for value in answer]

    def _check_signature(self, offered: Sequence[str]) -> None:
        for name, parameter in self._parameters.items():
            if parameter.default is not parameter.empty or parameter.kind in _VARIADIC:
                continue
            if name not in offered:
                raise UserError(
                    f"{self._name} needs '{name}', which is neither a standard argument nor a column of the data; "
                    f"{suggest(name, offered)}"
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UserError(f"{self._name} should take '{name}' by keyword")

    def _call_all(self, batches: Batches) -> list[Any]:
        if self.is_per_sample:
            calls = [_verl_arguments(completion) for batch in batches for completion in batch]
        else:
            calls = [_trl_arguments(batch, self._columns) for batch in batches]
        return [
            self._function(
                **{name: value for name, value in call.items() if self._takes_any or name in self._parameters}
            )
            for call in calls
        ]

    def _number(self, value: Any) -> float | None:
        if value is not None and not hasattr(value, "__float__"):
            raise UserError(f"{self._name} returned {value!r:.80} where a number or None was expected")
        return None if value is None else float(value)


def describe_failure(error: BaseException, source: str) -> str:
    """The exception, and the innermost line of the user's own file that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    place = f" ({source}, line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {redact(str(error)):.300}{place}"


async def _gather(awaitables: Sequence[Any]) -> list[Any]:
    """A failure is raised once all have ended. In a task of its own, sys.exit() would end the loop."""
    failures: list[BaseException] = []

    async def contained(awaitable: Any) -> Any:
        try:
            return await awaitable
        except BaseException as error:
            failures.append(error)

    results = await asyncio.gather(*map(contained, awaitables))
    if failures:
        raise failures[0]
    return results


def _trl_arguments(batch: Sequence[Completion], columns: Collection[str]) -> dict[str, Any]:
    return {name: [completion.columns.get(name) for completion in batch] for name in columns} | {
        "prompts": [completion.prompt for completion in batch],
        "completions": [completion.reply for completion in batch],
        "completion_ids": [completion.token_ids for completion in batch],
    }


def _verl_arguments(completion: Completion) -> dict[str, Any]:
    columns = completion.columns
    nested = columns.get("reward_model")
    holder = nested if isinstance(nested, dict) and "ground_truth" in nested else columns
    return {
        "data_source": columns.get("data_source"),
        "solution_str": completion.text,
        "ground_truth": holder.get("ground_truth", columns.get("answer")),
        "extra_info": columns.get("extra_info") or {},
    }


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    file = Path(source)
    sys.path.append(str(file.parent))  # for the file's neighbours; last, so that a math.py there shadows nothing
    name = file.stem if file.stem not in sys.modules.keys() | sys.stdlib_module_names else f"reward_{file.stem}"
    found = importlib.util.spec_from_file_location(name, file)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _load_function(reward: PythonReward, field: str) -> Callable[..., Any]:
    if reward.source.endswith(".py") and not Path(reward.source).is_file():
        raise UserError(f"{field}: there is no file {reward.source}")
    try:
        module = _import(reward.source)
    except (Exception, SystemExit) as error:
        hint = "" if reward.source.endswith(".py") else "; name a file with its .py"
        failure = describe_failure(error, reward.source)
        raise UserError(f"{field}: importing {reward.source} raised {failure}{hint}") from None
    functions: dict[str, Callable[..., Any]] = dict(inspect.getmembers(module, callable))
    if reward.default_name not in functions:
        hint = f"; {suggest(reward.default_name, functions)}" if functions else ""
        raise UserError(f"{field}: {reward.source} has no function '{reward.default_name}'{hint}")
    return functions[reward.default_name]
