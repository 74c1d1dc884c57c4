"""Per-token losses. Nothing here takes a mean: the sums are divided once, when the update is applied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlhfuse.spec.algorithm import Algorithm
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.samples import PerToken, Sample


@dataclass(frozen=True)
class Targets:
    """What the losses need to know of each token. A field that the algorithm does not use is empty."""

    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor

    @classmethod
    def of(cls, samples: Sequence[Sample], device: Device) -> Self:
        def joined(read: Callable[[Sample], PerToken]) -> Tensor:
            return device.tensor(np.concatenate([read(sample) for sample in samples]), torch.float32)

        return cls(
            logprobs=joined(lambda sample: sample.logprobs),
            reference_logprobs=joined(lambda sample: sample.reference_logprobs),
            values=joined(lambda sample: sample.values),
            advantages=joined(lambda sample: sample.advantages),
            returns=joined(lambda sample: sample.returns),
            weights=joined(lambda sample: np.full(sample.length, sample.loss_weight, np.float32)),
        )

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """The loss, and where clipping took effect."""
    ratio = log_ratio.exp()
    high = algorithm.clip_range_high or algorithm.clip_range
    plain, clipped = ratio * advantages, ratio.clamp(1 - algorithm.clip_range, 1 + high) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def truncated_importance(logprobs: Tensor, old_logprobs: Tensor, targets: Targets, cap: float) -> Tensor:
    """The factor that makes a token's ratio one to the sampler's probability, and at most `cap`. It has no gradient."""
    to_sampler = (logprobs.detach() - targets.logprobs).clamp(max=math.log(cap))
    return (to_sampler - (logprobs.detach() - old_logprobs)).exp()


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def clipped_value_loss(values: Tensor, targets: Targets, clip_range: float) -> Tensor:
    clipped = values.clamp(targets.values - clip_range, targets.values + clip_range)
    return torch.maximum((values - targets.returns).square(), (clipped - targets.returns).square()) / 2
