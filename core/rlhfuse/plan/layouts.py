"""Ways to share a number of workers among the roles, and what each is predicted to give."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rlhfuse.planning.costs import Costs, Hardware
from rlhfuse.planning.memory import Footprint, footprint
from rlhfuse.planning.simulator import Prediction, simulate
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.tuning import quickest_ratio, steps_to_simulate
from rlhfuse.planning.work import Part, Span
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import Workers

_POD_FIELDS = ("resources", "podTemplate")


class Layout(NamedTuple):
    trainer: int
    generation: int
    reward: int

    @classmethod
    def of(cls, spec: JobSpec) -> "Layout":
        return cls(*(getattr(spec.workers, role).replicas for role in cls._fields))

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """Other settings stay. A role that gets its first workers has the pods of the trainers that it ran in."""
        written = spec.workers.model_dump(exclude_unset=True)
        pods = {name: value for name, value in written.get("trainer", {}).items() if name in _POD_FIELDS}
        for role, count in self._asdict().items():
            settings = ({} if getattr(spec.workers, role).replicas else pods) | written.get(role, {})
            kept = {name: value for name, value in settings.items() if count or name not in _POD_FIELDS}
            written[role] = kept | {"replicas": count}
        return spec.model_copy(update={"workers": Workers.model_validate(written)})


def layouts_of(workers: int) -> list[Layout]:
    generation = {0, *(max(1, workers * quarters // 4) for quarters in (1, 2, 3))}
    splits = ((g, r) for g in sorted(generation) for r in (0, max(1, workers // 8)))
    return [Layout(workers - g - r, g, r) for g, r in splits if g + r < workers]


class Forecast(NamedTuple):
    layout: Layout
    ratio: float
    prediction: Prediction
    memory: float
    """The peak of the worker that needs most."""


@dataclass(frozen=True)
class Forecaster:
    sizes: JobSizes
    hardware: Hardware
    spans: Sequence[Span]
    steps: Sequence[Sequence[Part]]

    def forecast(self, spec: JobSpec, ratio: float | None) -> Forecast:
        """With no ratio, at the quickest."""
        plans, steps = plan_workers(spec.workers), self.steps[-steps_to_simulate(spec) :]
        generators = [plan.roles for plan in plans if Role.GENERATION in plan.roles]
        prompt = fmean(part.prompt for step in steps for part in step)
        groups = -(-spec.training.prompts_per_step // len(generators))
        groups = min(groups, max(1, spec.workers.generation.max_batch_size // spec.algorithm.group_size))
        cached = groups * (prompt + spec.algorithm.group_size * spec.sampling.max_new_tokens)

        def held_by(roles: frozenset[Role]) -> Footprint:
            return footprint(spec, self.sizes, self.hardware, roles, cached)

        costs = Costs.estimated(self.sizes, self.hardware, held_by(generators[0]).cache_room).fitted(self.spans)
        if ratio is None or not spec.can_migrate:
            ratio, prediction = quickest_ratio(spec, costs, steps)
        else:
            prediction = simulate(spec, costs, steps, ratio)
        memory = max(held_by(roles).peak for roles in {plan.roles for plan in plans})
        return Forecast(Layout.of(spec), ratio, prediction, memory)
