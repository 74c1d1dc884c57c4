"""The summed losses of a job's models, and their totals."""

from dataclasses import dataclass

from torch import Tensor

from rlhfuse.spec.algorithm import Ppo
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.trainer.losses import Targets, clipped_surrogate, clipped_value_loss, k3, truncated_importance


@dataclass
class LossTotals:
    policy_loss: float = 0.0
    value_loss: float = 0.0
    clipped_tokens: int = 0
    logprob_gap: float = 0.0
    """Largest difference from the sampler. Measured only while the weights are those that sampled."""


@dataclass
class Objective:
    spec: JobSpec
    totals: LossTotals
    is_first_update: bool
    weighs_importance: bool

    def policy_loss(self, logprobs: Tensor, targets: Targets) -> Tensor:
        old_logprobs, totals = targets.logprobs, self.totals
        if self.is_first_update:  # these weights did the sampling, so the ratio is exactly 1
            old_logprobs = logprobs.detach()
            totals.logprob_gap = max(totals.logprob_gap, float((old_logprobs - targets.logprobs).abs().max()))
        losses, is_clipped = clipped_surrogate(logprobs - old_logprobs, targets.advantages, self.spec.algorithm)
        if self.weighs_importance:
            losses = losses * truncated_importance(logprobs, old_logprobs, targets, self.spec.algorithm.importance_cap)
        if coefficient := self.spec.kl_in_loss:
            losses = losses + coefficient * k3(logprobs, targets.reference_logprobs)
        loss = losses @ targets.weights
        totals.policy_loss += loss.item()
        totals.clipped_tokens += int(is_clipped.sum())
        return loss

    def value_loss(self, values: Tensor, targets: Targets) -> Tensor:
        assert isinstance(self.spec.algorithm, Ppo)
        loss = clipped_value_loss(values, targets, self.spec.algorithm.value_clip_range) @ targets.weights
        self.totals.value_loss += loss.item()
        return loss
