"""Which workers a model's new weights go from and to."""

from collections.abc import Sequence
from typing import NamedTuple

from rlhfuse.planning.grid import grids
from rlhfuse.planning.topology import copies_to_refresh, plan_workers
from rlhfuse.spec.job import JobSpec


class Route(NamedTuple):
    """Workers are named by their place in the plans."""

    holders: Sequence[int]
    """Between them, they have the whole model."""
    receivers: Sequence[int]

    @property
    def members(self) -> list[int]:
        return list(dict.fromkeys([*self.holders, *self.receivers]))


def routes(spec: JobSpec, model: str) -> list[Route]:
    """A trainer is served by its own replica, which is nearest.

    One broadcast serves all other workers, so that the weights enter each node once. By gRPC they spread over the
    replicas instead, to share the load.
    """
    grid, ranks = grids(spec)[model], spec.workers.trainer.ranks
    replicas = [range(ranks)] if grid.is_fully_sharded else [grid.of_replica(each) for each in range(grid.replicas)]
    receivers: list[list[int]] = [[] for _ in replicas]
    for index, plan in enumerate(plan_workers(spec.workers)):
        if model in copies_to_refresh(plan.roles, spec):
            elsewhere = 0 if spec.workers.weight_sync == "broadcast" else (index - ranks) % len(replicas)
            receivers[index // len(replicas[0]) if index < ranks else elsewhere].append(index)
    return [Route(*pair) for pair in zip(replicas, receivers, strict=True) if pair[1]]


def is_broadcast(spec: JobSpec, route: Route) -> bool:
    return spec.workers.weight_sync == "broadcast" and len(route.members) > 1
