"""Which ranks hold which part of a trained model."""

import math
from typing import NamedTuple

from rlhfuse.spec.job import JobSpec


class Position(NamedTuple):
    replica: int
    stage: int
    slot: int
    """Among the ranks that share the stage's matrices."""


class Grid(NamedTuple):
    """Ranks that share matrices are neighbours, as they exchange the most; then come a replica's stages."""

    replicas: int
    stages: int
    tensor: int
    is_reversed: bool = False
    is_fully_sharded: bool = False

    def of_replica(self, replica: int) -> range:
        size = self.stages * self.tensor
        return range(replica * size, (replica + 1) * size)

    def of_stage(self, replica: int, stage: int) -> range:
        first = self._along(stage) * self.tensor
        return self.of_replica(replica)[first : first + self.tensor]

    def position(self, rank: int) -> Position:
        block, slot = divmod(rank, self.tensor)
        replica, place = divmod(block, self.stages)
        return Position(replica, self._along(place), slot)

    def _along(self, stage: int) -> int:
        return self.stages - 1 - stage if self.is_reversed else stage


def grids(spec: JobSpec) -> dict[str, Grid]:
    """Fused, the critic runs against the actor, so that each fills the other's bubbles."""
    trainer = spec.workers.trainer

    def grid(model: str) -> Grid:
        split, is_reversed = trainer.split_of(model), model == "critic" and spec.fusion.intra_stage
        return Grid(trainer.ranks // split.ranks, *split, is_reversed, bool(trainer.fully_sharded))

    return {model: grid(model) for model in spec.trained}


def fused_groups(spec: JobSpec) -> int:
    """Into how many sets the ranks fall, of the fewest that hold whole pipelines of every model."""
    return math.gcd(*(grid.replicas for grid in grids(spec).values()))
