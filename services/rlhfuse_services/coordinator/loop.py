"""The training loop. It does not know where its workers run."""

from dataclasses import dataclass

from rlhfuse.planning.learning_rate import share_of_peak
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.coordinator.advantages import assign_advantages
from rlhfuse_services.coordinator.checkpoints import Checkpoints, Position
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.metrics import StepMetrics
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.prompts import PromptFeed
from rlhfuse_services.coordinator.rewards import assign_rewards, is_tied
from rlhfuse_services.coordinator.rollout import roll_out
from rlhfuse_services.coordinator.run_folder import RunFolder
from rlhfuse_services.coordinator.updates import plan_updates
from rlhfuse_services.coordinator.vitals import Vitals
from rlhfuse_services.samples import Group


@dataclass
class TrainingLoop:
    spec: JobSpec
    fleet: Fleet
    prompts: PromptFeed
    folder: RunFolder
    checkpoints: Checkpoints
    progress: Progress

    async def run(self, position: Position) -> None:
        training = self.spec.training
        vitals = Vitals(self.spec, self.folder.read_metrics(), self.progress.say)
        for step in range(position.step + 1, training.steps + 1):
            metrics = StepMetrics(self.spec, step, await self.fleet.busy_seconds())
            sampled, kept = await self._collect(step, metrics)
            assign_advantages(kept, self.spec.algorithm)
            with metrics.timing("training"):
                for update in plan_updates(kept, self.spec, step):
                    outcome = await self.fleet.update(update, share_of_peak(training, step))
                    metrics.add_update(update, outcome)
            with metrics.timing("sync"):
                await self.fleet.publish(version=step)

            line = metrics.finish(sampled, await self.fleet.busy_seconds(), len(self.fleet.workers))
            self.folder.record(line, sampled)
            self.progress.show(line)
            vitals.check(line, sampled)
            if step % training.checkpoint_every == 0 or step == training.steps:
                with self.checkpoints.saving(Position(step=step, rows_taken=self.prompts.rows_taken)) as destination:
                    await self.fleet.save_checkpoint(destination)

    async def _collect(self, step: int, metrics: StepMetrics) -> tuple[list[Group], list[Group]]:
        """All the groups that the step sampled, and those that it trains on."""
        wanted = self.spec.training.prompts_per_step
        sampled: list[Group] = []
        kept: list[Group] = []
        for _ in range(self.spec.sampling_rounds):
            prompts, skipped = self.prompts.take(wanted - len(kept), first_index=len(sampled))
            metrics.skipped_prompts += skipped
            groups = await roll_out(self.fleet, prompts, self.spec, step, metrics)
            assign_rewards(groups, self.spec)
            sampled += groups
            kept += [group for group in groups if not (self.spec.dynamic_sampling and is_tied(group, self.spec))]
            if len(kept) == wanted:
                break
        return sampled, kept
