"""The training loop. It does not know where its workers run."""

from dataclasses import dataclass

from rlhfuse.errors import UserError
from rlhfuse.planning.learning_rate import share_of_peak
from rlhfuse.spec.algorithm import Grpo
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.coordinator.advantages import assign_advantages
from rlhfuse_services.coordinator.checkpoints import Checkpoints, Position
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.metrics import StepMetrics
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.prompts import PromptFeed
from rlhfuse_services.coordinator.rewards import assign_rewards, first_failure, is_tied
from rlhfuse_services.coordinator.rollout import roll_out
from rlhfuse_services.coordinator.run_folder import RunFolder
from rlhfuse_services.coordinator.updates import plan_updates
from rlhfuse_services.samples import Group, samples_of

FAILING_STEPS_ALLOWED = 3


@dataclass
class TrainingLoop:
    spec: JobSpec
    fleet: Fleet
    prompts: PromptFeed
    folder: RunFolder
    checkpoints: Checkpoints
    progress: Progress
    failing_steps: int = 0

    async def run(self, position: Position) -> None:
        for step in range(position.step + 1, self.spec.training.steps + 1):
            metrics = StepMetrics(self.spec, step, await self.fleet.busy_seconds())
            sampled, kept = await self._collect(step, metrics)
            assign_advantages(kept, self.spec.algorithm)
            with metrics.timing("training"):
                for update in plan_updates(kept, self.spec, step):
                    outcome = await self.fleet.update(update, share_of_peak(self.spec.training, step))
                    metrics.add_update(update, outcome)
            with metrics.timing("sync"):
                await self.fleet.publish(version=step)

            line = metrics.finish(sampled, await self.fleet.busy_seconds(), len(self.fleet.workers))
            self.folder.record(line, sampled)
            self.progress.show(line)
            self._check_rewards(sampled, step)
            if step % self.spec.training.checkpoint_every == 0:
                with self.checkpoints.saving(Position(step, self.prompts.rows_taken)) as destination:
                    await self.fleet.save_checkpoint(destination)

    async def _collect(self, step: int, metrics: StepMetrics) -> tuple[list[Group], list[Group]]:
        """All the groups that the step sampled, and those that it trains on."""
        algorithm, wanted = self.spec.algorithm, self.spec.training.prompts_per_step
        dynamic = algorithm.dynamic_sampling if isinstance(algorithm, Grpo) else None
        sampled: list[Group] = []
        kept: list[Group] = []
        for _ in range(dynamic.max_rounds if dynamic else 1):
            prompts, skipped = self.prompts.take(wanted - len(kept), first_index=len(sampled))
            metrics.skipped_prompts += skipped
            groups = await roll_out(self.fleet, prompts, self.spec, step, metrics)
            assign_rewards(groups, self.spec)
            sampled += groups
            kept += [group for group in groups if not (dynamic and is_tied(group, self.spec))]
            if len(kept) == wanted:
                break
        return sampled, kept

    def _check_rewards(self, groups: list[Group], step: int) -> None:
        rewards = [sample.reward for sample in samples_of(groups)]
        failed = rewards.count(None)
        self.failing_steps = self.failing_steps + 1 if 2 * failed > len(rewards) else 0
        if not failed:
            return
        cause = first_failure(groups, self.spec)
        self.progress.say(f"step {step}: {failed} of {len(rewards)} samples have no reward and are left out; {cause}")
        # A run of one or two steps that never had its rewards must not pass for a success either.
        if self.failing_steps == min(FAILING_STEPS_ALLOWED, self.spec.training.steps):
            raise UserError(f"most rewards have failed for {self.failing_steps} step(s) running; {cause}")
