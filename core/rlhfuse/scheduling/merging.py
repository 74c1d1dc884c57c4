"""Stage merging: a coarser problem, in which every stage is as wide as the widest."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlhfuse.scheduling.problem import Op, Pipeline, Problem, Task


@dataclass(frozen=True)
class Merged:
    problem: Problem
    """Each of its devices is a block of real ones."""
    parts: list[list[list[int]]]
    """By pipeline and merged stage, the real stages."""

    @classmethod
    def of(cls, problem: Problem) -> "Merged | None":
        """None if all stages are as wide already."""
        widths = {len(devices) for pipeline in problem.pipelines for devices in pipeline.devices}
        if len(widths) < 2:
            return None
        pipelines, parts = zip(*(_merged(pipeline, max(widths)) for pipeline in problem.pipelines), strict=True)
        return cls(replace(problem, devices=-(-problem.devices // max(widths)), pipelines=pipelines), list(parts))

    def expand(self, tasks: Iterable[Task]) -> Iterator[Task]:
        for pipeline, microbatch, merged, op in tasks:
            stages = self.parts[pipeline][merged]
            yield from (Task(pipeline, microbatch, stage, op) for stage in stages[:: 1 if op == Op.FORWARD else -1])


def _merged(pipeline: Pipeline, width: int) -> tuple[Pipeline, list[list[int]]]:
    """A merged stage costs its share of the block's time, since its real stages work on several micro-batches at once.

    The rest of the time that one micro-batch takes through them counts as sending.
    """
    blocks = [devices.start // width for devices in pipeline.devices]
    parts = [list(stages) for _, stages in itertools.groupby(range(len(blocks)), key=blocks.__getitem__)]
    firsts = [stages[0] for stages in parts]
    shares = np.array([len(devices) / width for devices in pipeline.devices])
    forward, backward, weights, activation = (
        np.add.reduceat(table * shares, firsts, axis=1)
        for table in (pipeline.forward, pipeline.backward, pipeline.weights, pipeline.activation)
    )
    waits = (pipeline.forward + pipeline.backward) / 2 * (1 - shares)
    waits[:, :-1] += pipeline.send[:, : len(blocks) - 1]
    devices = [range(blocks[first], blocks[first] + 1) for first in firsts]
    send = np.add.reduceat(waits, firsts, axis=1)
    return Pipeline(pipeline.model, devices, forward, backward, weights, activation, send), parts
