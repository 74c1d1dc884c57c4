"""The summed losses of a job's models, and their totals."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlhfuse.spec.algorithm import Ppo
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.trainer.losses import Targets, clipped_surrogate, clipped_value_loss, k3, truncated_importance


@dataclass(frozen=True)
class LossTotals:
    policy_loss: float = 0.0
    value_loss: float = 0.0
    clipped_tokens: int = 0
    logprob_gap: float = 0.0
    """Largest difference from the sampler. Measured only while the weights are those that sampled."""
    summed_logprob_gap: float = 0.0
    compared_tokens: int = 0


@dataclass
class Objective:
    spec: JobSpec
    is_first_update: bool
    weighs_importance: bool
    _compared_tokens: int = 0
    # They stay on the device until the end, so that no chunk makes the host wait.
    _policy_terms: list[Tensor] = field(default_factory=list)
    _value_losses: list[Tensor] = field(default_factory=list)

    def policy_loss(self, logprobs: Tensor, targets: Targets) -> Tensor:
        # In the first update these weights did the sampling, so the ratio is exactly 1.
        old_logprobs = logprobs.detach() if self.is_first_update else targets.logprobs
        losses, is_clipped = clipped_surrogate(logprobs - old_logprobs, targets.advantages, self.spec.algorithm)
        if self.weighs_importance:
            losses = losses * truncated_importance(logprobs, old_logprobs, targets, self.spec.algorithm.importance_cap)
        if coefficient := self.spec.kl_in_loss:
            losses = losses + coefficient * k3(logprobs, targets.reference_logprobs)
        loss, gaps = losses @ targets.weights, (old_logprobs - targets.logprobs).abs()
        self._compared_tokens += self.is_first_update * len(gaps)
        self._policy_terms.append(
            torch.stack([loss.detach(), is_clipped.sum(dtype=loss.dtype), gaps.max(), gaps.sum()])
        )
        return loss

    def value_loss(self, values: Tensor, targets: Targets) -> Tensor:
        assert isinstance(self.spec.algorithm, Ppo)
        loss = clipped_value_loss(values, targets, self.spec.algorithm.value_clip_range) @ targets.weights
        self._value_losses.append(loss.detach())
        return loss

    def totals(self, models: Collection[str]) -> LossTotals:
        policy = torch.stack(self._policy_terms).tolist() if self._policy_terms and "actor" in models else []
        value = torch.stack(self._value_losses).tolist() if self._value_losses and "critic" in models else []
        losses, clipped, largest, summed = zip([0, 0, 0, 0], *policy, strict=True)
        compared = self._compared_tokens * bool(policy)
        return LossTotals(sum(losses), sum(value), int(sum(clipped)), max(largest), sum(summed), compared)
