"""Plans an update for ranks that train in step. The coordinator and the simulator both use it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.grid import Grid, fused_groups, grids
from rlhfuse.planning.memory import token_budget
from rlhfuse.planning.micro_batches import MicroBatch, cut, cut_into_single_passes, tokens_of
from rlhfuse.planning.program import Instruction, Program, instructions
from rlhfuse.planning.shares import share_out
from rlhfuse.planning.stage_costs import pipeline_of
from rlhfuse.planning.work import Part
from rlhfuse.scheduling.problem import Problem, Schedule
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.serial import serial_order
from rlhfuse.spec.job import JobSpec

_BATCHES_PER_STAGE = 3
_FUSED_BATCHES_PER_STAGE = 1  # the other model fills the bubbles, and larger passes are quicker
_LEAST_SHARE_OF_BUDGET = 4  # below that, a pass is too small to keep a device busy
_MOST_TIMES_SERIAL_PEAK = 2


@dataclass(frozen=True)
class UpdatePlan:
    grids: Mapping[str, Grid]
    micro_batches: Mapping[str, Sequence[Sequence[MicroBatch]]]
    """By model, then by replica."""
    fused_groups: Sequence[tuple[Problem, Schedule]]

    @property
    def seconds(self) -> float:
        return max(schedule.makespan for _, schedule in self.fused_groups)

    def programs(self) -> Iterator[Program]:
        """By rank."""
        for number, (problem, schedule) in enumerate(self.fused_groups):
            first = number * problem.devices
            by_rank: dict[int, list[Instruction]] = {first + device: [] for device in range(problem.devices)}
            for rank, instruction in instructions(problem, schedule, first):
                by_rank[rank].append(instruction)
            for rank, own in by_rank.items():
                batches = {m: self.micro_batches[m][grid.position(rank).replica] for m, grid in self.grids.items()}
                yield Program(batches, own)


def plan_update(
    spec: JobSpec, costs: Costs, parts: Mapping[str, Sequence[Part]], room: float, order: Callable[[Problem], Schedule]
) -> UpdatePlan:
    """`parts` are by model, and `room` is the memory that a rank has for activations."""
    by_model = grids(spec)
    batches = {model: _cut(spec, costs, grid, parts[model]) for model, grid in by_model.items()}
    is_searched = spec.fusion.intra_stage and any(grid.stages > 1 for grid in by_model.values())
    groups = fused_groups(spec)

    def solve(group: int) -> tuple[Problem, Schedule]:
        pipelines = [
            pipeline_of(
                model, grid, replica, batches[model][group * factor + replica], costs, splits_backward=is_searched
            )
            for model, grid in by_model.items()
            for factor in [grid.replicas // groups]
            for replica in range(factor)
        ]
        problem = Problem(spec.workers.trainer.ranks // groups, pipelines, is_searched)
        one_by_one = replay(problem, serial_order(problem))
        if not is_searched:
            return problem, one_by_one
        least = one_by_one.peak_memory
        problem = replace(problem, max_memory=max(least, min(room, _MOST_TIMES_SERIAL_PEAK * least)))
        return problem, order(problem)

    return UpdatePlan(by_model, batches, [solve(group) for group in range(groups)])


def _cut(spec: JobSpec, costs: Costs, grid: Grid, parts: Sequence[Part]) -> list[list[MicroBatch]]:
    budget = token_budget(spec.training.micro_batch_tokens, costs.hardware.is_gpu)
    shares = share_out(parts, grid.replicas)
    if grid.is_fully_sharded:  # every pass gathers weights, so all ranks make equally many
        batches = [cut_into_single_passes(share, budget) for share in shares]
        most = max(map(len, batches))
        return [own + [MicroBatch()] * (most - len(own)) for own in batches]
    if grid.stages > 1:
        is_fused = spec.fusion.intra_stage and sum(each.stages > 1 for each in grids(spec).values()) > 1
        per_stage = _FUSED_BATCHES_PER_STAGE if is_fused else _BATCHES_PER_STAGE
        # The largest budget that needs that many, as one that just suffices would leave a sample over.
        even = (sum(map(tokens_of, parts)) - 1) // (grid.replicas * (grid.stages * per_stage - 1))
        budget = min(budget, max(even, math.ceil(budget / _LEAST_SHARE_OF_BUDGET)))
    return [cut(share, budget) for share in shares]
