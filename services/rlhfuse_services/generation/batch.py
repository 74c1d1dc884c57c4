"""Which samples are decoding, and where each lies in the cache. Touches no tensor."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from rlhfuse.errors import JobError
from rlhfuse_services.samples import Group, Sample

Item = TypeVar("Item")


@dataclass(eq=False)
class Decoding:
    """A sample that is not finished."""

    group: Group
    member: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, group: Group, sample: Sample) -> "Decoding":
        return cls(group, sample.member, sample.completion_ids.tolist(), sample.logprobs.tolist())

    def append(self, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise JobError("the actor's logits are not finite; if it has diverged, lower spec.training.learningRate")
        self.token_ids.append(token)
        self.logprobs.append(logprob)

    def as_sample(self, weight_version: int, stop_ids: Collection[int]) -> Sample:
        ids, logprobs = np.array(self.token_ids, np.int32), np.array(self.logprobs, np.float32)
        return Sample(
            self.member, weight_version, ids, logprobs, stopped=any(i in stop_ids for i in self.token_ids[-1:])
        )

    @property
    def next_input(self) -> int:
        return self.token_ids[-1] if self.token_ids else int(self.group.prompt_ids[-1])


class Capacity(NamedTuple):
    slots: int
    """Samples at once."""
    rows: int
    """Prompts at once."""
    prefix_tokens: int
    completion_tokens: int

    @property
    def tokens(self) -> int:
        return self.slots * self.completion_tokens + self.rows * self.prefix_tokens


class Move(NamedTuple):
    source: int
    target: int


def fit_capacity(waiting: Collection[Sequence[Decoding]], new_tokens: int, most_samples: int, tokens: int) -> Capacity:
    """The largest cache of at most `tokens` that the waiting groups can use, and at least enough for one group."""
    samples = sum(map(len, waiting))
    members = -(-samples // len(waiting))
    prefix_tokens = max(len(cohort[0].group.prompt_ids) - 1 for cohort in waiting)
    # Spare rows let new groups in while the stragglers of earlier ones still hold their prompts.
    rows_per_group = min(members, 2)
    affordable = tokens // (members * new_tokens + rows_per_group * prefix_tokens)
    groups = max(1, min(len(waiting), most_samples // members, affordable))
    slots = max(min(samples, groups * members), *map(len, waiting))
    return Capacity(slots, min(len(waiting), groups * rows_per_group), prefix_tokens, new_tokens)


@dataclass
class Batch:
    """Slots and rows stay dense, so that attention reads the front of the cache as one tensor."""

    capacity: Capacity
    slots: list[Decoding] = field(default_factory=list)
    rows: list[Group] = field(default_factory=list)

    def admit(self, waiting: deque[list[Decoding]]) -> list[Group]:
        """Takes whole groups from the front of the queue while they fit, and returns them."""
        rows_before = len(self.rows)
        while waiting and self._has_room(waiting[0]):
            cohort = waiting.popleft()
            self.rows.append(cohort[0].group)
            self.slots.extend(cohort)
        return self.rows[rows_before:]

    def cohorts(self) -> list[list[Decoding]]:
        """The samples of each row."""
        by_group: dict[Group, list[Decoding]] = {group: [] for group in self.rows}
        for decoding in self.slots:
            by_group[decoding.group].append(decoding)
        return list(by_group.values())

    def remove(self, leaving: Collection[Decoding]) -> tuple[list[Move], list[Move]]:
        """Returns the moves of slots and of rows that close the gaps."""
        slot_moves = _compact(self.slots, set(leaving))
        return slot_moves, _compact(self.rows, set(self.rows) - {decoding.group for decoding in self.slots})

    def _has_room(self, cohort: Sequence[Decoding]) -> bool:
        return (
            len(self.rows) < self.capacity.rows
            and len(self.slots) + len(cohort) <= self.capacity.slots
            and len(cohort[0].group.prompt_ids) - 1 <= self.capacity.prefix_tokens
        )


def _compact(items: list[Item], leaving: set[Item]) -> list[Move]:
    staying = len(items) - len(leaving)
    gaps = [index for index in range(staying) if items[index] in leaving]
    beyond = [index for index in range(staying, len(items)) if items[index] not in leaving]
    moves = [Move(source, target) for source, target in zip(beyond, gaps, strict=True)]
    for source, target in moves:
        items[target] = items[source]
    del items[staying:]
    return moves
