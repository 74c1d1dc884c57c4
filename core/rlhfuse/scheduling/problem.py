"""Pipelines that share devices, and an order of their tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]
"""By micro-batch, then by stage."""


class Op(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHTS = "W"
    """The weight gradient of a split backward pass."""


class Task(NamedTuple):
    pipeline: int
    microbatch: int
    stage: int
    op: Op


@dataclass(frozen=True)
class Pipeline:
    model: int
    devices: Sequence[range]
    """Those of each stage, first to last. A task takes all of its stage's devices at once."""
    forward: Table
    backward: Table
    """The input gradient. A backward pass that is not split takes `weights` longer."""
    weights: Table
    activation: Table
    """Memory on each of the stage's devices, from the forward pass to the micro-batch's last task there."""
    send: Table
    """The delay between a stage and the next, either way. It keeps no device busy."""


@dataclass(frozen=True)
class Problem:
    devices: int
    pipelines: Sequence[Pipeline]
    splits_backward: bool = False
    max_memory: float = float("inf")


@dataclass(frozen=True)
class Schedule:
    tasks: Sequence[Task]
    """Each comes after those that it needs. A device runs its own in this order."""
    starts: Sequence[float]
    ends: Sequence[float]
    peak_memory: float

    @property
    def makespan(self) -> float:
        return max(self.ends, default=0.0)


TOLERANCE = 1e-9
"""Relative. Sums of floats, such as eight times 1.95, miss their exact value by far less."""


def is_within(value: float, limit: float) -> bool:
    return value <= limit * (1 + TOLERANCE)
