"""The calls that update the weights, and bring them to where they are needed."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty

from rlhfuse.planning.grid import fused_groups
from rlhfuse.planning.pipelines import plan_update
from rlhfuse.planning.program import PROGRAM_JSON, Program
from rlhfuse.planning.schedule_cache import ScheduleCache
from rlhfuse.planning.shares import share_out
from rlhfuse.planning.stage_costs import applying_seconds
from rlhfuse.planning.topology import Role
from rlhfuse.planning.weight_routes import Route, is_broadcast, routes
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1 import trainer_pb2, weights_pb2
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.tuner import Tuner
from rlhfuse_services.coordinator.updates import Outcome, Update, needing_a_pass
from rlhfuse_services.samples import Group, keeping, parts_by_model, select
from rlhfuse_services.wire.codec import encode_group
from rlhfuse_services.wire.peer import Peer

_Planned = tuple[list[Program], float | None]


async def accumulate(trainer: Peer, groups: Sequence[Group], program: Program | None = None) -> trainer_pb2.LossTotals:
    def assignments() -> Iterator[trainer_pb2.Assignment]:
        yield from (trainer_pb2.Assignment(group=encode_group(replace(group, row_json=""))) for group in groups)
        if program:
            yield trainer_pb2.Assignment(program_json=PROGRAM_JSON.dump_json(program))

    return await trainer.call(trainer.trainer.Accumulate, assignments())


class Trainers:
    def __init__(self, spec: JobSpec, fleet: Fleet, tuner: Tuner, activation_bytes: float) -> None:
        self._spec, self._workers, self._ranks = spec, fleet.workers, fleet.having(Role.TRAINER)
        self._tuner, self._activation_bytes, self._schedules = (
            tuner,
            activation_bytes,
            ScheduleCache(fused_groups(spec)),
        )

        self._planner = ThreadPoolExecutor(1, "planner")
        self._routes = {model: routes(spec, model) for model in spec.trained}

    def plan(self, updates: Sequence[Update]) -> list[Callable[[], Awaitable[Outcome]]]:
        """The calls that take the updates' gradients. Later ones are planned while earlier ones run."""
        needed = [{group.index: group for group in needing_a_pass(update.groups, self._spec)} for update in updates]
        if not self._spec.workers.trainer.is_in_step:
            return [partial(self._accumulate_apart, groups) for groups in needed]
        return [
            partial(self._accumulate_in_step, groups, self._planner.submit(self._plan, groups)) for groups in needed
        ]

    async def apply(self, update: Update, taken: Outcome, learning_rate_share: float) -> Outcome:
        if not update.groups:
            return Outcome()
        request = trainer_pb2.ApplyRequest(denominator=update.denominator, learning_rate_share=learning_rate_share)
        answers = await concurrently(rank.call(rank.trainer.Apply, request) for rank in self._ranks)
        return replace(taken, gradient_norms=dict(answers[0].gradient_norms))

    async def publish(self, version: int) -> None:
        """Names the trainers' weights `version`, and brings every other copy to them."""
        request = trainer_pb2.PublishRequest(version=version)
        await concurrently(rank.call(rank.trainer.Publish, request) for rank in self._ranks)
        for model, own in self._routes.items():  # in turn, as a worker may have a part in the broadcast of each
            is_narrow = model == "actor" and self._spec.uses_vllm and self._tuner.costs.hardware.element_bytes == 2
            wanted = weights_pb2.ModelVersion(model=model, version=version, in_bfloat16=is_narrow)
            await concurrently(call for route in own for call in self._refreshing(route, wanted))

    async def save_checkpoint(self, folder: Path) -> None:
        request = trainer_pb2.Folder(path=str(folder))
        await concurrently(rank.call(rank.trainer.SaveCheckpoint, request) for rank in self._ranks)

    async def load_checkpoint(self, folder: Path, step: int) -> None:
        request = trainer_pb2.Folder(path=str(folder))
        await concurrently(rank.call(rank.trainer.LoadCheckpoint, request) for rank in self._ranks)
        await self.publish(version=step)

    async def export(self, checkpoint: Path, folder: Path) -> None:
        lead, request = self._ranks[0], trainer_pb2.ExportRequest(checkpoint=str(checkpoint), destination=str(folder))
        await lead.call(lead.trainer.Export, request)

    async def _accumulate_apart(self, groups: dict[int, Group]) -> Outcome:
        shares = zip(self._ranks, share_out([g.part for g in groups.values()], len(self._ranks)), strict=True)
        return Outcome(await concurrently(accumulate(rank, select(groups, share)) for rank, share in shares if share))

    def _plan(self, groups: dict[int, Group]) -> _Planned:
        is_measured, costs = self._tuner.has_measured, self._tuner.costs
        parts = parts_by_model(list(groups.values()), self._spec)
        plan = plan_update(self._spec, costs, parts, self._activation_bytes, self._schedules)
        return list(plan.programs()), plan.seconds + applying_seconds(self._spec, costs) if is_measured else None

    async def _accumulate_in_step(self, groups: dict[int, Group], planning: Future[_Planned]) -> Outcome:
        programs, seconds = await asyncio.wrap_future(planning)
        calls = (accumulate(rank, _named_in(own, groups), own) for rank, own in zip(self._ranks, programs, strict=True))
        return Outcome(await concurrently(calls), predicted_seconds=seconds)

    def _refreshing(self, route: Route, wanted: weights_pb2.ModelVersion) -> Iterator[Coroutine[Any, Any, Empty]]:
        workers = self._workers
        if is_broadcast(self._spec, route):
            yield from (workers[index].call(workers[index].weights.Broadcast, wanted) for index in route.members)
            return
        for index in route.receivers:
            sources = ["" if holder == index else workers[holder].address for holder in route.holders]
            yield workers[index].call(
                workers[index].weights.Pull, weights_pb2.PullRequest(wanted=wanted, sources=sources)
            )


def _named_in(program: Program, groups: dict[int, Group]) -> list[Group]:
    parts = [part for batches in program.micro_batches.values() for batch in batches for part in batch.parts]
    samples = {(part.group, member) for part in parts for member in part.lengths}
    named = (groups[index] for index in sorted({part.group for part in parts}))
    return keeping(named, lambda group, sample: (group.index, sample.member) in samples)
