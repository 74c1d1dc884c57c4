"""The training loop. It does not know where its workers run."""

from dataclasses import dataclass

from rlhfuse.planning.learning_rate import share_of_peak
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.trainer_pb2 import LossTotals
from rlhfuse_services.coordinator.advantages import assign_advantages
from rlhfuse_services.coordinator.checkpoints import Checkpoints, Position
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.metrics import StepMetrics
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.prompts import PromptFeed
from rlhfuse_services.coordinator.rewards import is_kept
from rlhfuse_services.coordinator.rollout import Rollout
from rlhfuse_services.coordinator.run_folder import RunFolder
from rlhfuse_services.coordinator.trainers import Trainers
from rlhfuse_services.coordinator.tuner import Tuner
from rlhfuse_services.coordinator.updates import Outcome, plan_updates
from rlhfuse_services.coordinator.vitals import Vitals
from rlhfuse_services.samples import Group


@dataclass
class TrainingLoop:
    spec: JobSpec
    fleet: Fleet
    trainers: Trainers
    tuner: Tuner
    prompts: PromptFeed
    folder: RunFolder
    checkpoints: Checkpoints
    progress: Progress

    async def run(self, position: Position) -> None:
        spec, training = self.spec, self.spec.training
        vitals = Vitals(spec, self.folder.read_metrics(), self.progress.say)
        await self.fleet.take_trace(since=0)  # of loading
        for step in range(position.step + 1, training.steps + 1):
            metrics = StepMetrics(spec, step)
            sampled, kept, early_losses = await self._collect(step, metrics)
            assign_advantages(kept, spec.algorithm)
            with metrics.timing("training"):
                updates = list(plan_updates(kept, spec, step))
                for number, (update, accumulate) in enumerate(zip(updates, self.trainers.plan(updates), strict=True)):
                    is_early = number == 0 and spec.takes_early_gradients
                    taken = Outcome(early_losses) if is_early else await accumulate()
                    metrics.add_update(update, await self.trainers.apply(update, taken, share_of_peak(training, step)))
            with metrics.timing("sync"):
                await self.trainers.publish(version=step)

            trace = await self.fleet.take_trace(since=metrics.began)
            line = metrics.finish(sampled, trace, self.tuner.ratio)
            self.folder.record(line, sampled, trace)
            self.progress.show(line)
            vitals.check(line, sampled)
            self.tuner.observe(trace.spans, [group.part for group in sampled[: training.prompts_per_step]])
            if step % training.checkpoint_every == 0 or step == training.steps:
                with self.checkpoints.saving(Position(step=step, rows_taken=self.prompts.rows_taken)) as destination:
                    await self.trainers.save_checkpoint(destination)

    async def _collect(self, step: int, metrics: StepMetrics) -> tuple[list[Group], list[Group], list[LossTotals]]:
        """All the groups that the step sampled, those that it trains on, and the losses of their early gradients."""
        wanted = self.spec.training.prompts_per_step
        sampled, kept, losses = list[Group](), list[Group](), list[LossTotals]()
        for _ in range(self.spec.sampling_rounds):
            groups, skipped = self.prompts.take(wanted - len(kept), first_index=len(sampled))
            metrics.skipped_prompts += skipped
            losses += await Rollout(self.spec, self.fleet, self.tuner, groups, step, metrics).run()
            sampled += groups
            kept += [group for group in groups if is_kept(group, self.spec)]
            if len(kept) == wanted:
                break
        return sampled, kept, losses
