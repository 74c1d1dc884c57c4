"""When to migrate: the ratio that is quickest in simulation."""

from collections.abc import Sequence

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.simulator import Prediction, simulation
from rlhfuse.planning.work import Part
from rlhfuse.spec.job import JobSpec

NEVER = 0.0
FIRST_RATIO = 0.2  # the paper's best, until there are lengths to go by
RECENT_STEPS = 8
_ENOUGH_SAMPLES = 1024
_RATIOS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.95)
_LEAST_GAIN = 0.005  # a larger ratio moves more, so it must be clearly quicker


def steps_to_simulate(spec: JobSpec) -> int:
    """Large steps differ little from each other."""
    return min(RECENT_STEPS, -(-_ENOUGH_SAMPLES // (spec.training.prompts_per_step * spec.algorithm.group_size)))


def quickest_ratio(spec: JobSpec, costs: Costs, steps: Sequence[Sequence[Part]]) -> tuple[float, Prediction]:
    at = simulation(spec, costs, steps)
    ratio, best = NEVER, at(NEVER)
    for candidate in _RATIOS if spec.can_migrate else ():
        prediction = at(candidate)
        if prediction.step_seconds < best.step_seconds * (1 - _LEAST_GAIN):
            ratio, best = candidate, prediction
    return ratio, best
