"""One round of generation, scoring and early gradients. `Flow` decides who does what; this makes the calls."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from rlhfuse.errors import JobError
from rlhfuse.planning.flow import Flow, Task
from rlhfuse.planning.migration import Move
from rlhfuse.planning.work import Activity
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.generation_pb2 import GenerateRequest
from rlhfuse_proto.v1.trainer_pb2 import LossTotals
from rlhfuse_services.coordinator.concurrency import together
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.metrics import StepMetrics
from rlhfuse_services.coordinator.migrator import Migrator
from rlhfuse_services.coordinator.rewards import assign_rewards
from rlhfuse_services.coordinator.scoring import score
from rlhfuse_services.coordinator.trainers import accumulate
from rlhfuse_services.coordinator.tuner import Tuner
from rlhfuse_services.coordinator.updates import EarlyUpdate
from rlhfuse_services.samples import Group, select
from rlhfuse_services.wire.codec import decode_group, encode_group


class Rollout:
    def __init__(
        self, spec: JobSpec, fleet: Fleet, tuner: Tuner, prompts: Sequence[Group], step: int, metrics: StepMetrics
    ) -> None:
        self._spec, self._workers, self._tuner, self._step, self._metrics = spec, fleet.workers, tuner, step, metrics
        self._groups = {group.index: group for group in prompts}
        self._early = EarlyUpdate(spec, step)
        self._flow = Flow(spec, tuner.costs, {g.index: len(g.prompt_ids) for g in prompts}, self._on_scored)
        self._migrator = Migrator(spec, fleet.workers, tuner.costs, self._groups, step, metrics.migrations)
        self._has_groups: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._delivered: set[tuple[int, int]] = set()
        self._totals: list[LossTotals] = []
        self._generated_at = self._scored_at = 0.0

    async def run(self) -> list[LossTotals]:
        """Fills the prompts' groups with rewarded samples. Returns the losses of the gradients that it has taken."""
        began = time.perf_counter()
        async with together() as self._tasks:
            for worker, groups in self._flow.placement.items():
                self._tasks.create_task(self._generate(worker, groups))
        if not self._flow.is_done:
            raise JobError(f"generation ended with {self._flow.unfinished} sample(s) missing")
        self._metrics.stage_seconds["generation"] += self._generated_at - began
        self._metrics.stage_seconds["scoring"] += self._scored_at - self._generated_at
        self._metrics.stage_seconds["training"] += time.perf_counter() - self._scored_at
        return self._totals

    async def _generate(self, index: int, groups: Sequence[int]) -> None:
        worker = self._workers[index]
        prompts = (encode_group(replace(self._groups[group], row_json="")) for group in groups)
        requests = (GenerateRequest(group=p, step=self._step, weight_version=self._step - 1) for p in prompts)
        async for finished in worker.stream(worker.generation.Generate, requests):
            self._has_groups[index].set()
            for message in finished.groups:
                self._deliver(decode_group(message), worker.name)
            self._go_on()

    def _deliver(self, alone: Group, sender: str) -> None:
        (sample,), group = alone.samples, self._groups[alone.index]
        if (group.index, sample.member) in self._delivered:
            raise JobError(f"{sender} delivered a sample that had already finished")
        self._delivered.add((group.index, sample.member))
        group.samples.append(sample)
        self._flow.finish(group.index, sample.member, sample.length)
        self._generated_at = time.perf_counter()

    def _go_on(self) -> None:
        for move in self._flow.due_moves(self._tuner.ratio):
            self._tasks.create_task(self._migrate(move))
        for task in self._flow.next_tasks(time.perf_counter()):
            self._metrics.early_tokens[task.activity] += task.completion_tokens if self._flow.unfinished else 0
            self._tasks.create_task(self._perform(task))

    async def _migrate(self, move: Move) -> None:
        await self._has_groups[move.source].wait()
        await self._migrator.move(
            move, then=lambda destination: self._tasks.create_task(self._generate(destination, []))
        )
        self._flow.release(move.source)
        self._go_on()

    async def _perform(self, task: Task) -> None:
        worker, groups = self._workers[task.worker], select(self._groups, task.parts)
        if task.activity is Activity.GRADIENT:
            self._totals.append(await accumulate(worker, groups))
        else:
            await score(worker, task.activity, groups, self._spec)
        self._flow.complete(task)
        self._go_on()

    def _on_scored(self, index: int) -> Collection[int]:
        group, self._scored_at = self._groups[index], time.perf_counter()
        group.samples.sort(key=lambda sample: sample.member)
        assign_rewards([group], self._spec)
        return self._early.prepare(group)
