"""Ways to share a number of devices among the roles, and a manifest's workers for each."""

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import MAX_DEVICES_PER_REPLICA, Split, Workers

_POD_FIELDS = ("resources", "podTemplate")
_SPLIT_FIELDS = ("pipelineParallel", "tensorParallel")


class Layout(NamedTuple):
    trainer: int
    generation: int
    reward: int
    actor: Split = Split()
    critic: Split = Split()
    is_fully_sharded: bool = False
    shares_scoring: bool = True
    generation_devices: int = 1

    @classmethod
    def of(cls, spec: JobSpec) -> "Layout":
        workers, trainer = spec.workers, spec.workers.trainer
        counts = trainer.ranks, workers.generation.replicas, workers.reward.replicas
        return cls(
            *counts,
            trainer.actor_split,
            trainer.critic_split,
            bool(trainer.fully_sharded),
            spec.fusion.shared_scoring,
            workers.generation.tensor_parallel,
        )

    @property
    def devices(self) -> int:
        return self.trainer + self.generation * self.generation_devices + self.reward

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Other settings stay. A role that gets its first workers has the pods of the trainers that it ran in."""
        written = spec.workers.model_dump(exclude_unset=True)
        trainer = written.get("trainer", {})
        of_one_rank = _scaled(trainer, Fraction(1, spec.workers.trainer.devices_per_replica))
        pods = {name: value for name, value in of_one_rank.items() if name in _POD_FIELDS}
        for role, count in {"generation": self.generation, "reward": self.reward}.items():
            settings = ({} if getattr(spec.workers, role).replicas else pods) | written.get(role, {})
            kept = {name: value for name, value in settings.items() if count or name not in _POD_FIELDS}
            written[role] = kept | {"replicas": count}
        written["trainer"] = self._trainer_from(trainer)
        fusion = spec.fusion if self.shares_scoring else spec.fusion.model_copy(update={"shared_scoring": False})
        return spec.model_copy(update={"workers": Workers.model_validate(written), "fusion": fusion})

    def _trainer_from(self, written: dict[str, Any]) -> dict[str, Any]:
        """Ranks that share matrices share a pod, as only there do they have the GPUs' own links."""
        tensor, had = max(self.actor.tensor, self.critic.tensor), written.get("devicesPerReplica", 1)
        per_replica = math.lcm(math.gcd(had, self.trainer), tensor)
        per_replica = per_replica if per_replica <= MAX_DEVICES_PER_REPLICA else math.gcd(tensor, 8)
        dropped = {*_SPLIT_FIELDS, "devicesPerReplica", "critic", *["fullySharded"] * bool(written.get("fullySharded"))}
        settings = {name: value for name, value in written.items() if name not in dropped}
        settings |= {"replicas": self.trainer // per_replica}
        counts = {"devicesPerReplica": per_replica, **dict(zip(_SPLIT_FIELDS, self.actor, strict=True))}
        settings |= {name: count for name, count in counts.items() if count > 1}
        if self.critic != self.actor:
            settings["critic"] = dict(zip(_SPLIT_FIELDS, self.critic, strict=True))
        if self.is_fully_sharded:
            settings["fullySharded"] = True
        return _scaled(settings, Fraction(per_replica, had))


def _scaled(pods: dict[str, Any], factor: Fraction) -> dict[str, Any]:
    """For pods with that many times the ranks."""

    def scaled(quantity: str) -> str:
        return re.sub(r"[\d.]+", lambda number: f"{float(Fraction(number[0]) * factor):.15g}", quantity, count=1)

    if factor == 1 or not pods.get("resources"):
        return pods
    kinds = pods["resources"].items()
    return pods | {"resources": {kind: {name: scaled(q) for name, q in own.items()} for kind, own in kinds if own}}


def layouts_of(devices: int, spec: JobSpec) -> list[Layout]:
    each = spec.workers.generation.tensor_parallel
    generation = {*[0] * (each == 1), *(max(1, devices * quarters // (4 * each)) for quarters in (1, 2, 3))}
    splits = ((devices - g * each - r, g, r) for g in sorted(generation) for r in (0, max(1, devices // 8)))
    shares = spec.fusion.shared_scoring
    return [Layout(*counts, shares_scoring=shares, generation_devices=each) for counts in splits if counts[0] > 0]
