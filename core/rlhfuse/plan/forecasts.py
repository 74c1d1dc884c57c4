"""What a layout is predicted to give."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rlhfuse.plan.layouts import Layout
from rlhfuse.planning.costs import Costs, Hardware
from rlhfuse.planning.memory import Footprint, footprint, sharded_if_needed
from rlhfuse.planning.simulator import Prediction, simulate
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.tuning import quickest_ratio, steps_to_simulate
from rlhfuse.planning.work import Part, Span
from rlhfuse.spec.job import JobSpec


class Forecast(NamedTuple):
    layout: Layout
    is_fully_sharded: bool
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
        layout, spec = Layout.of(spec), sharded_if_needed(spec, self.sizes, self.hardware)
        plans, steps = plan_workers(spec.workers), self.steps[-steps_to_simulate(spec) :]
        generators = [plan.roles for plan in plans if Role.GENERATION in plan.roles]
        prompt = fmean(part.prompt for step in steps for part in step)
        groups = -(-spec.training.prompts_per_step // len(generators))
        groups = min(groups, max(1, spec.workers.generation.max_batch_size // spec.algorithm.group_size))
        cached = groups * (prompt + spec.algorithm.group_size * spec.sampling.max_new_tokens)

        def held_by(roles: frozenset[Role]) -> Footprint:
            return footprint(spec, self.sizes, self.hardware, roles, cached)

        room, devices = held_by(generators[0]).cache_room, spec.workers.generation.tensor_parallel
        costs = Costs.estimated(self.sizes, self.hardware, room, devices).fitted(self.spans)
        if ratio is None or not spec.can_migrate:
            ratio, prediction = quickest_ratio(spec, costs, steps)
        else:
            prediction = simulate(spec, costs, steps, ratio)
        memory = max(held_by(roles).peak for roles in {plan.roles for plan in plans})
        return Forecast(layout, spec.workers.trainer.fully_sharded or False, ratio, prediction, memory)
