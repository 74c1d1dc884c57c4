"""The embedded trainer: whole transformers models, with float32 weights."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from rlhfuse.errors import JobError
from rlhfuse.spec.algorithm import Ppo
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.models import Critic, Policy
from rlhfuse_services.samples import Group, keeping, samples_of
from rlhfuse_services.trainer.backend import LossTotals
from rlhfuse_services.trainer.learner import Learner
from rlhfuse_services.trainer.losses import Targets, clipped_surrogate, clipped_value_loss, k3
from rlhfuse_services.trainer.replicas import Replicas
from rlhfuse_services.weights.versioned import Versioned


class TorchBackend:
    def __init__(
        self,
        spec: JobSpec,
        actor: Versioned[Policy],
        critic: Versioned[Critic] | None,
        tokenizer: Any,
        replicas: Replicas,
    ) -> None:
        training = spec.training
        self._spec, self._algorithm, self._tokenizer, self._replicas = spec, spec.algorithm, tokenizer, replicas
        self._actor = Learner(actor, training, training.learning_rate)
        critic_rate = training.learning_rate if training.critic_learning_rate is None else training.critic_learning_rate
        self._critic = Learner(critic, training, critic_rate) if critic else None
        self._learners = [learner for learner in (self._actor, self._critic) if learner]

    def accumulate(self, groups: Sequence[Group]) -> LossTotals:
        version = self._actor.weights.version
        if stale := {sample.weight_version for sample in samples_of(groups)} - {version}:
            raise JobError(f"samples from weight version {min(stale)} reached a trainer at version {version}")
        totals = LossTotals()
        learning = keeping(groups, lambda _, sample: sample.moves_the_actor(self._spec))
        self._actor.accumulate(learning, lambda logprobs, targets: self._policy_loss(logprobs, targets, totals))
        if self._critic:
            self._critic.accumulate(groups, lambda values, targets: self._value_loss(values, targets, totals))
        return totals

    def apply(self, denominator: float, learning_rate_share: float) -> dict[str, float]:
        norms = {}
        for learner in self._learners:
            learner.weights.is_changing = True
            norms[learner.weights.name] = learner.apply(self._replicas, denominator, learning_rate_share)
        return norms

    def publish(self, version: int) -> None:
        for learner in self._learners:
            learner.weights.publish(version)

    def save_checkpoint(self, folder: Path) -> None:
        self._transfer_checkpoint("save", folder)

    def load_checkpoint(self, folder: Path) -> None:
        self._transfer_checkpoint("load", folder)

    def export(self, folder: Path) -> None:
        module: Any = self._actor.weights.model.module
        # transformers loads generation configs that it then refuses to save, which would lose the model at the end.
        original, module.generation_config = module.generation_config, GenerationConfig()
        module.save_pretrained(folder)
        module.generation_config = original
        original.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])
        self._tokenizer.save_pretrained(folder)

    def _policy_loss(self, logprobs: Tensor, targets: Targets, totals: LossTotals) -> Tensor:
        old_logprobs = targets.logprobs
        if not self._actor.weights.is_changing:  # these weights did the sampling, so the ratio is exactly 1
            old_logprobs = logprobs.detach()
            totals.logprob_gap = max(totals.logprob_gap, float((old_logprobs - targets.logprobs).abs().max()))
        losses, is_clipped = clipped_surrogate(logprobs - old_logprobs, targets.advantages, self._algorithm)
        if coefficient := self._spec.kl_in_loss:
            losses = losses + coefficient * k3(logprobs, targets.reference_logprobs)
        loss = losses @ targets.weights
        totals.policy_loss += loss.item()
        totals.clipped_tokens += int(is_clipped.sum())
        return loss

    def _value_loss(self, values: Tensor, targets: Targets, totals: LossTotals) -> Tensor:
        assert isinstance(self._algorithm, Ppo)
        loss = clipped_value_loss(values, targets, self._algorithm.value_clip_range) @ targets.weights
        totals.value_loss += loss.item()
        return loss

    def _transfer_checkpoint(self, direction: str, folder: Path) -> None:
        from torch.distributed import checkpoint  # slow to import, and a short run never needs it

        state = {name: tensor for learner in self._learners for name, tensor in learner.state().items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # it says that it runs in one process
            try:
                getattr(checkpoint, direction)(state, checkpoint_id=folder, no_dist=True)
            except checkpoint.CheckpointException as error:
                cause = next(iter(error.failures.values()))[0]
                raise JobError(f"cannot {direction} the checkpoint {folder}: {cause}") from None
