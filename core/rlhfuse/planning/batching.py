"""Cuts work into mini-batches, shares for workers, and micro-batches."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from rlhfuse.seeds import Purpose, random_stream
from rlhfuse.spec.job import JobSpec

Item = TypeVar("Item")


def mini_batches(groups: int, members: int, *, count: int, seed: int, step: int, epoch: int) -> list[set[int]]:
    """Sets of samples, numbered group by group. Groups stay whole where they can, so that they share their prompt."""
    order = random_stream(seed, Purpose.MINI_BATCHES, step, epoch).permutation(groups)
    samples = (order[:, None] * members + np.arange(members)).ravel()
    return [set(part.tolist()) for part in np.array_split(samples, count)]


def update_members(spec: JobSpec, step: int, groups: int) -> Iterator[dict[int, list[int]]]:
    """For each of a step's updates, its members by the position of their group."""
    training, size = spec.training, spec.algorithm.group_size
    for epoch in range(training.epochs):
        for numbers in mini_batches(
            groups, size, count=training.mini_batches, seed=training.seed, step=step, epoch=epoch
        ):
            members: dict[int, list[int]] = {}
            for number in sorted(numbers):
                members.setdefault(number // size, []).append(number % size)
            yield members


def balance(
    items: Sequence[Item], size: Callable[[Item], int], parts: int, limit: float = math.inf
) -> list[list[Item]]:
    """`parts` lists of near-equal total size, and more if that keeps them within `limit`. Items keep their order."""
    sizes = [size(item) for item in items]
    lightest = [(0, part) for part in range(parts)]
    members: list[list[int]] = [[] for _ in range(parts)]
    for index in sorted(range(len(items)), key=lambda index: -sizes[index]):
        if lightest[0][0] and lightest[0][0] + sizes[index] > limit:
            heapq.heappush(lightest, (0, len(members)))
            members.append([])
        load, part = lightest[0]
        heapq.heapreplace(lightest, (load + sizes[index], part))
        members[part].append(index)
    return [[items[index] for index in sorted(indices)] for indices in members]


def cut_by_budget(items: Sequence[Item], size: Callable[[Item], int], budget: int) -> list[list[Item]]:
    """Few and even batches of at most `budget`. An item over the budget is a batch by itself."""
    fewest = math.ceil(sum(min(size(item), budget) for item in items) / budget)
    return [batch for batch in balance(items, size, max(fewest, 1), budget) if batch]


def consecutive_runs(items: Iterable[Item], size: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Batches of at most `budget` that keep the items' order. An item over the budget is a batch by itself."""
    run, total = list[Item](), 0
    for item in items:
        if run and total + size(item) > budget:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run
