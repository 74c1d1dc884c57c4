"""Advantages, for each algorithm. A sample without a reward gets none, and is in no mean."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from rlhfuse.spec.algorithm import Algorithm, Grpo, Ppo, Reinforce, Rloo
from rlhfuse_services.samples import Group, Sample, keeping, samples_of

Floats = NDArray[np.float64]

_SAMPLE_EPSILON = 1e-4  # or a reward model's rounding noise would become an advantage among rewards all but tied
_TOKEN_EPSILON = 1e-8
_GAE_BLOCK = 256


def assign_advantages(groups: Sequence[Group], algorithm: Algorithm) -> None:
    groups = keeping(groups, lambda _, sample: sample.reward is not None)
    if not (samples := list(samples_of(groups))):
        return
    if isinstance(algorithm, Ppo):
        _assign_token_advantages(samples, algorithm)
        return
    for sample, advantage in zip(samples, _sample_advantages(groups, algorithm), strict=True):
        sample.advantages = np.full(sample.length, advantage, np.float32)


def centred(values: Floats) -> Floats:
    """Exactly 0 where all are equal, whatever their mean rounds to."""
    shifted: Floats = values - values[0]
    return shifted - float(shifted.mean())


def leave_one_out(values: Floats) -> Floats:
    return centred(values) * len(values) / max(len(values) - 1, 1)


def scaled(values: Floats, epsilon: float) -> Floats:
    return values / (values.std(ddof=1) + epsilon) if len(values) > 1 else values


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """GAE as matrix products, a block at a time so that memory does not grow with the square of the length."""
    advantages = np.append(rewards + gamma * np.append(values[1:], 0) - values, 0)
    discounts = _discount_matrix(gamma * gae_lambda)
    for start in reversed(range(0, len(rewards), _GAE_BLOCK)):
        block = advantages[start : start + _GAE_BLOCK + 1]  # its last element is final, and carries all that follows
        block[:] = discounts[: len(block), : len(block)] @ block
    return advantages[:-1]


@cache
def _discount_matrix(decay: float) -> Floats:
    positions = np.arange(_GAE_BLOCK + 1)
    discounts: Floats = np.triu(decay ** np.abs(positions - positions[:, None]))
    return discounts


def _kl_penalties(sample: Sample, algorithm: Algorithm) -> Floats:
    if not algorithm.kl_coefficient:
        return np.zeros(sample.length)
    return algorithm.kl_coefficient * (sample.logprobs.astype(np.float64) - sample.reference_logprobs)


def _sample_advantages(groups: Sequence[Group], algorithm: Grpo | Rloo | Reinforce) -> Floats:
    rewards = [np.array([sample.reward for sample in group.samples], np.float64) for group in groups]
    if isinstance(algorithm, Grpo):
        by_group = map(centred, rewards)
        return np.concatenate([scaled(a, _SAMPLE_EPSILON) if algorithm.normalize_advantages else a for a in by_group])
    for group, group_rewards in zip(groups, rewards, strict=True):
        group_rewards -= [_kl_penalties(sample, algorithm).sum() for sample in group.samples]
    if algorithm.group_size == 1:
        rewards = [np.concatenate(rewards)]
    advantages = np.concatenate([leave_one_out(r) if isinstance(algorithm, Rloo) else centred(r) for r in rewards])
    return scaled(advantages, _SAMPLE_EPSILON) if algorithm.normalize_advantages else advantages


def _assign_token_advantages(samples: Sequence[Sample], ppo: Ppo) -> None:
    by_sample = []
    for sample in samples:
        rewards, values = -_kl_penalties(sample, ppo), sample.values.astype(np.float64)
        rewards[-1] += sample.reward
        by_sample.append(generalized_advantages(rewards, values, ppo.gamma, ppo.gae_lambda))
        sample.returns = (by_sample[-1] + values).astype(np.float32)
    advantages = np.concatenate(by_sample)
    if ppo.normalize_advantages:
        advantages = scaled(centred(advantages), _TOKEN_EPSILON)
    for sample, part in zip(samples, np.split(advantages, np.cumsum([s.length for s in samples])[:-1]), strict=True):
        sample.advantages = part.astype(np.float32)
