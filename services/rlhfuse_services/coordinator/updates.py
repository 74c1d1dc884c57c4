"""Turns a step's samples into optimizer updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rlhfuse.planning.batching import balance, mini_batches
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.trainer_pb2 import LossTotals
from rlhfuse_services.samples import Group, Sample, samples_of


@dataclass(frozen=True)
class Update:
    groups: list[Group]
    """Empty when every sample is left out; the update is then skipped."""
    denominator: float


@dataclass(frozen=True)
class Outcome:
    totals: Sequence[LossTotals] = ()
    gradient_norms: dict[str, float] = field(default_factory=dict)


def plan_updates(groups: Sequence[Group], spec: JobSpec, step: int) -> Iterator[Update]:
    algorithm, training = spec.algorithm, spec.training
    for sample in samples_of(groups):
        sample.loss_weight = 1 / sample.length if algorithm.loss_aggregation == "sequence" else 1.0
    for epoch in range(training.epochs):
        for numbers in mini_batches(
            len(groups), algorithm.group_size, count=training.mini_batches, seed=training.seed, step=step, epoch=epoch
        ):
            chosen: dict[int, list[Sample]] = {}
            for number in sorted(numbers):
                position, member = divmod(number, algorithm.group_size)
                sample = groups[position].samples[member]
                if sample.reward is not None and (sample.stopped or not algorithm.mask_truncated):
                    chosen.setdefault(position, []).append(sample)
            batch = [replace(groups[position], samples=samples) for position, samples in chosen.items()]
            yield Update(batch, _denominator(list(samples_of(batch)), spec))


def share_out(groups: Sequence[Group], trainers: int) -> list[list[Group]]:
    """Near-equal tokens for each trainer. Groups are split only when there are too few to go round."""
    pieces = -(-trainers // len(groups))
    parts = [
        replace(group, samples=samples)
        for group in groups
        for samples in balance(group.samples, lambda sample: sample.length, pieces)
        if samples
    ]
    return balance(parts, lambda group: group.tokens, trainers)


def _denominator(samples: Sequence[Sample], spec: JobSpec) -> float:
    match spec.algorithm.loss_aggregation:
        case "token":
            return sum(sample.length for sample in samples)
        case "sequence":
            return len(samples)
        case "constant":
            return len(samples) * spec.sampling.max_new_tokens
