"""Sums each sample's scores into its reward. A reward that failed is None, never 0."""

import math
from collections.abc import Sequence

from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import reward_names
from rlhfuse_services.samples import Group, Sample, Score

_LARGEST_REWARD = 1e30  # beyond this, float32 advantages overflow


def usable_value(score: Score) -> float | None:
    return score.value if score.value is not None and abs(score.value) < _LARGEST_REWARD else None


def assign_rewards(groups: Sequence[Group], spec: JobSpec) -> None:
    for group in groups:
        for sample, total in zip(group.samples, _weighted_sums(group, spec), strict=True):
            sample.reward = None if total is None else total - _overlong_penalty(sample, spec)


def is_kept(group: Group, spec: JobSpec) -> bool:
    """Dynamic sampling drops a tie. The length penalty is left out: it sets apart answers that are all wrong."""
    return not spec.dynamic_sampling or len(set(_weighted_sums(group, spec)) - {None}) > 1


def first_failure(groups: Sequence[Group], spec: JobSpec) -> str:
    names = reward_names(spec.rewards)
    for group in groups:
        applying = _applying(group, spec)
        for sample in group.samples:
            for index in applying:
                if usable_value(score := sample.scores[index]) is None:
                    return f"spec.rewards[{index}] ({names[index]}): {score.failure or f'returned {score.value}'}"
    return ""


def _applying(group: Group, spec: JobSpec) -> list[int]:
    """A function that returns None for a whole group does not apply to that prompt, unless none of them does.

    That holds only where the baseline is the group's own. Against any other, leaving a term out would count it as 0.
    """
    rewards = range(len(spec.rewards))
    if spec.critic or spec.algorithm.group_size == 1:
        return list(rewards)
    return [i for i in rewards if any(sample.scores[i] != Score() for sample in group.samples)] or list(rewards)


def _weighted_sums(group: Group, spec: JobSpec) -> list[float | None]:
    applying = _applying(group, spec)
    sums = []
    for sample in group.samples:
        values = {index: usable_value(sample.scores[index]) for index in applying}
        terms = [spec.rewards[index].weight * value for index, value in values.items() if value is not None]
        sums.append(math.fsum(terms) if len(terms) == len(applying) else None)
    return sums


def _overlong_penalty(sample: Sample, spec: JobSpec) -> float:
    penalty = spec.overlong_penalty
    if not penalty:
        return 0.0
    excess = sample.length - (spec.sampling.max_new_tokens - penalty.buffer_tokens)
    return penalty.factor * max(excess, 0) / penalty.buffer_tokens
