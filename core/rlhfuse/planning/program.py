"""What one rank does for one update: its tasks, and its sends and receives between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from pydantic import TypeAdapter

from rlhfuse.planning.micro_batches import MicroBatch
from rlhfuse.planning.work import Phase
from rlhfuse.scheduling.problem import Op, Problem, Schedule

MODELS = ("actor", "critic")
"""By their number in a scheduling problem."""


class Action(StrEnum):
    RUN = "run"
    SEND = "send"
    """The result of that task."""
    RECEIVE = "receive"
    """The input of that task."""


class Instruction(NamedTuple):
    action: Action
    model: str
    microbatch: int
    phase: Phase
    peer: int = -1


@dataclass(frozen=True)
class Program:
    micro_batches: Mapping[str, Sequence[MicroBatch]]
    instructions: Sequence[Instruction]

    @classmethod
    def alone(cls, micro_batches: Mapping[str, Sequence[MicroBatch]]) -> Self:
        """For a rank that holds whole models."""
        tasks = ((model, index) for model, batches in micro_batches.items() for index in range(len(batches)))
        phases = (Phase.FORWARD, Phase.BACKWARD)
        return cls(micro_batches, [Instruction(Action.RUN, *task, phase) for task in tasks for phase in phases])


PROGRAM_JSON = TypeAdapter(Program)


def instructions(problem: Problem, schedule: Schedule, first_rank: int = 0) -> Iterator[tuple[int, Instruction]]:
    """Pairs of a rank and an instruction, in one sequence of which each rank follows its own.

    A send and its receive stand together in it. So they pair up without tags, and the earliest thing that is not done
    can always be done, even where a send blocks until it is received. Tasks stand in the order in which they end,
    which posts a receive before the task that will be running when its message comes.
    """
    backward = Phase.INPUT_GRADIENT if problem.splits_backward else Phase.BACKWARD
    phases = {Op.FORWARD: (Phase.FORWARD, 1), Op.BACKWARD: (backward, -1), Op.WEIGHTS: (Phase.WEIGHT_GRADIENT, 0)}
    for _, task in sorted(zip(schedule.ends, schedule.tasks, strict=True), key=lambda pair: pair[0]):
        pipeline, (phase, onward) = problem.pipelines[task.pipeline], phases[task.op]
        what, ranks = (MODELS[pipeline.model], task.microbatch, phase), pipeline.devices[task.stage]
        yield from ((first_rank + rank, Instruction(Action.RUN, *what)) for rank in ranks)
        if onward and 0 <= task.stage + onward < len(pipeline.devices):
            for sender, receiver in zip(ranks, pipeline.devices[task.stage + onward], strict=True):
                yield first_rank + sender, Instruction(Action.SEND, *what, first_rank + receiver)
                yield first_rank + receiver, Instruction(Action.RECEIVE, *what, first_rank + sender)
