"""One rank of the trainer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlhfuse.errors import JobError
from rlhfuse.planning.micro_batches import cut
from rlhfuse.planning.program import Program
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.activations import training_budget
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.samples import Group, parts_by_model, samples_of
from rlhfuse_services.trainer import checkpoint
from rlhfuse_services.trainer.executor import StageRun, execute
from rlhfuse_services.trainer.objective import LossTotals, Objective
from rlhfuse_services.trainer.ranks import Ranks
from rlhfuse_services.trainer.setup import build_learner
from rlhfuse_services.weights.versioned import Versioned


class Trainer:
    def __init__(self, spec: JobSpec, ranks: Ranks, shared: Mapping[str, Versioned[TokenModel]]) -> None:
        """It trains the `shared` models in place, and loads its own part of any other."""
        self._spec, self._ranks = spec, ranks
        wanted, numerics_differ = spec.algorithm.importance_sampling, spec.uses_vllm or ranks.device.dtype.itemsize < 4
        self._weighs_importance = numerics_differ if wanted is None else wanted
        self.learners = {name: build_learner(spec, name, ranks, shared.get(name)) for name in spec.trained}

    def accumulate(self, groups: Sequence[Group], program: Program | None = None) -> LossTotals:
        """Adds the gradient of the samples' summed loss. With no program, no other rank takes part."""
        actor = self.learners["actor"].weights
        if stale := {sample.weight_version for sample in samples_of(groups)} - {actor.version}:
            raise JobError(f"samples from weight version {min(stale)} reached a trainer at version {actor.version}")
        is_timed = program is not None
        for learner in self.learners.values():
            learner.open_gradients()
        if not program:
            stages = [learner.weights.model.stage for learner in self.learners.values()]
            budget = min(training_budget(stage, self._spec.training.micro_batch_tokens) for stage in stages)
            program = Program.alone(
                {name: cut(own, budget) for name, own in parts_by_model(groups, self._spec).items()}
            )
        objective = Objective(self._spec, not actor.is_changing, self._weighs_importance)
        losses = {"actor": objective.policy_loss, "critic": objective.value_loss}
        runs = {
            name: StageRun(learner, groups, program.micro_batches[name], losses[name], is_timed)
            for name, learner in self.learners.items()
        }
        execute(program, runs, self._ranks)
        # Ranks that share matrices all compute the same loss, and the first reports it.
        return objective.totals([name for name, learner in self.learners.items() if not learner.place.position.slot])

    def apply(self, denominator: float, learning_rate_share: float) -> dict[str, float]:
        """Takes one optimizer step, together with the other ranks. Returns each model's gradient norm."""
        return {name: learner.apply(denominator, learning_rate_share) for name, learner in self.learners.items()}

    def publish(self, version: int) -> None:
        for learner in self.learners.values():
            learner.weights.publish(version)

    def save_checkpoint(self, folder: Path) -> None:
        pieces = [piece for learner in self.learners.values() for piece in learner.state(with_copies=False)]
        checkpoint.save(pieces, folder, is_alone=self._ranks.count == 1)

    def load_checkpoint(self, folder: Path) -> None:
        checkpoint.load([piece for each in self.learners.values() for piece in each.state(with_copies=True)], folder)
