"""What workers do, in the units in which it is measured, shared out and predicted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self


class Activity(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    SCORE = "score"
    """The reference, the critic and reward models."""
    GRADIENT = "gradient"
    # Ranks that train in step record each task. Its work counts as the stage's share of the model's layers.
    ACTOR_FORWARD = "actor forward"
    ACTOR_LOSS = "actor loss"
    ACTOR_BACKWARD = "actor backward"
    ACTOR_INPUT_GRADIENT = "actor input gradient"
    ACTOR_WEIGHT_GRADIENT = "actor weight gradient"
    CRITIC_FORWARD = "critic forward"
    CRITIC_LOSS = "critic loss"
    CRITIC_BACKWARD = "critic backward"
    CRITIC_INPUT_GRADIENT = "critic input gradient"
    CRITIC_WEIGHT_GRADIENT = "critic weight gradient"
    REDUCE = "sum gradients"
    OPTIMIZE = "optimizer"
    WEIGHTS = "receive weights"
    CACHE = "receive caches"
    FUNCTIONS = "reward functions"

    @property
    def uses_device(self) -> bool:
        return self not in (Activity.CACHE, Activity.FUNCTIONS)


class Phase(StrEnum):
    """Of a micro-batch's way through a stage."""

    FORWARD = "forward"
    LOSS = "loss"
    """The output layer, forward and backward."""
    BACKWARD = "backward"
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"

    def of(self, model: str) -> Activity:
        return Activity(f"{model} {self}")


class Work(NamedTuple):
    calls: float = 1
    units: float = 0
    """Tokens for a model; samples for reward functions; bytes otherwise."""
    attended: float = 0
    """Pairs of a token and an earlier one that it attends to."""

    @classmethod
    def total(cls, works: Iterable["Work"]) -> Self:
        return cls(*map(sum, zip(cls(0), *works, strict=True)))

    @classmethod
    def of_sequence(cls, length: int, after: int = 0) -> Self:
        return cls(0, length, length * (after + length / 2))

    def scaled(self, factor: float) -> Self:
        return type(self)(*(term * factor for term in self))


@dataclass(frozen=True)
class Part:
    """Some or all of a group's samples. A pass over them computes their prompt once."""

    group: int
    prompt: int
    lengths: Mapping[int, int]
    """By member."""

    @cached_property
    def work(self) -> Work:
        completions = (Work.of_sequence(length, self.prompt) for length in self.lengths.values())
        return Work.total([Work.of_sequence(self.prompt), *completions])

    def only(self, members: Iterable[int]) -> Self:
        return replace(self, lengths={member: self.lengths[member] for member in sorted(members)})


def one_pass(parts: Iterable[Part]) -> Work:
    return Work.total([Work(), *(part.work for part in parts)])


class Span(NamedTuple):
    worker: str
    activity: Activity
    start: float
    seconds: float
    work: Work
