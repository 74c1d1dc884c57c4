"""Splits a problem into fused groups: sets of pipelines that share no device with the rest."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from rlhfuse.scheduling.problem import Pipeline, Problem, Task


@dataclass(frozen=True)
class Group:
    problem: Problem
    """With its devices and pipelines numbered from 0."""
    copies: list[list[int]]
    """For each place where the group occurs, the numbers of its pipelines in the whole problem."""

    def repeat(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for pipeline, microbatch, stage, op in tasks:
            yield from (Task(copy[pipeline], microbatch, stage, op) for copy in self.copies)


def fused_groups(problem: Problem) -> list[Group]:
    """The distinct ones. Pipelines with no micro-batches are in none."""
    groups: dict[Hashable, Group] = {}
    for members in _connected(problem):
        originals = [problem.pipelines[member] for member in members]
        used = sorted(set().union(*map(_devices_of, originals)))
        renumbered = {device: number for number, device in enumerate(used)}
        pipelines = [
            replace(pipeline, devices=[range(renumbered[d[0]], renumbered[d[-1]] + 1) for d in pipeline.devices])
            for pipeline in originals
        ]
        group = Group(replace(problem, devices=len(used), pipelines=pipelines), [])
        groups.setdefault(tuple(map(_signature, pipelines)), group).copies.append(members)
    return list(groups.values())


def _devices_of(pipeline: Pipeline) -> set[int]:
    return {device for devices in pipeline.devices for device in devices}


def _connected(problem: Problem) -> list[list[int]]:
    found: list[tuple[set[int], list[int]]] = []
    for index, pipeline in enumerate(problem.pipelines):
        if len(pipeline.forward):
            devices = _devices_of(pipeline)
            touched = [group for group in found if group[0] & devices]
            found = [group for group in found if not group[0] & devices]
            members = sorted([index, *(member for _, others in touched for member in others)])
            found.append((devices.union(*(others for others, _ in touched)), members))
    return [members for _, members in found]


def _signature(pipeline: Pipeline) -> Hashable:
    tables = (pipeline.forward, pipeline.backward, pipeline.weights, pipeline.activation, pipeline.send)
    return pipeline.model, tuple(pipeline.devices), *(table.tobytes() for table in tables)
