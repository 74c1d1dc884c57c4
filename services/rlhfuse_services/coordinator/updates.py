"""Turns a step's samples into optimizer updates."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rlhfuse.planning.batching import update_members
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.trainer_pb2 import LossTotals
from rlhfuse_services.coordinator.advantages import assign_advantages
from rlhfuse_services.coordinator.rewards import is_kept
from rlhfuse_services.samples import Group, Sample, keeping, samples_of


@dataclass(frozen=True)
class Update:
    groups: list[Group]
    """Empty when every sample is left out; the update is then skipped."""
    denominator: float


@dataclass(frozen=True)
class Outcome:
    totals: Sequence[LossTotals] = ()
    gradient_norms: dict[str, float] = field(default_factory=dict)
    predicted_seconds: float | None = None


def plan_updates(groups: Sequence[Group], spec: JobSpec, step: int) -> Iterator[Update]:
    for members in update_members(spec, step, len(groups)):
        chosen = (_in_loss(groups[position], members[position], spec) for position in members)
        batch = [group for group in chosen if group.samples]
        yield Update(batch, _denominator(list(samples_of(batch)), spec))


def needing_a_pass(groups: Sequence[Group], spec: JobSpec) -> list[Group]:
    return keeping(groups, lambda _, sample: bool(spec.critic) or sample.moves_the_actor(spec))


class EarlyUpdate:
    """A step's first update, put together group by group. It ends with the samples that `plan_updates` gives it."""

    def __init__(self, spec: JobSpec, step: int) -> None:
        self._spec = spec
        self._members = next(update_members(spec, step, spec.training.prompts_per_step))

    def prepare(self, group: Group) -> Collection[int]:
        """Returns the members of a rewarded group whose gradient can be taken now."""
        spec = self._spec
        if not spec.takes_early_gradients or not is_kept(group, spec):
            return ()
        assign_advantages([group], spec.algorithm)
        # Dynamic sampling shifts the groups' positions, and is early only where one update has them all.
        members = range(len(group.samples)) if spec.dynamic_sampling else self._members.get(group.index, ())
        return [sample.member for sample in samples_of(needing_a_pass([_in_loss(group, members, spec)], spec))]


def _in_loss(group: Group, members: Collection[int], spec: JobSpec) -> Group:
    algorithm, chosen = spec.algorithm, (group.samples[member] for member in members)
    samples = [s for s in chosen if s.reward is not None and (s.stopped or not algorithm.mask_truncated)]
    for sample in samples:
        sample.loss_weight = 1 / sample.length if algorithm.loss_aggregation == "sequence" else 1.0
    return replace(group, samples=samples)


def _denominator(samples: Sequence[Sample], spec: JobSpec) -> float:
    match spec.algorithm.loss_aggregation:
        case "token":
            return sum(sample.length for sample in samples)
        case "sequence":
            return len(samples)
        case "constant":
            return len(samples) * spec.sampling.max_new_tokens
