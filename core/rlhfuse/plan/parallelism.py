"""Chooses how the trained models are spread over a layout's trainer ranks."""

import math
from collections.abc import Sequence
from functools import cache

from rlhfuse.errors import UserError
from rlhfuse.plan.forecasts import Forecaster
from rlhfuse.plan.layouts import Layout
from rlhfuse.planning.costs import Costs
from rlhfuse.planning.memory import trainer_peak
from rlhfuse.planning.simulated_updates import simulate_updates
from rlhfuse.planning.splits import check_splits
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import Split

_TENSOR = (1, 2, 4, 8)  # within a node
_MOST_STAGES = 32
_ROOM_TO_SPARE = 0.9  # for the KV cache, and for what the estimate misses
_LEAST_GAIN = 0.02  # of a layout that is harder to run


def worth_forecasting(whole: Layout, spec: JobSpec, forecaster: Forecaster) -> list[Layout]:
    """Whole copies if they fit, and the split with the quickest updates if it beats them."""
    sizes, hardware = forecaster.sizes, forecaster.hardware
    costs = Costs.estimated(sizes, hardware, 0).fitted(forecaster.spans)
    spec = spec.model_copy(update={"fusion": spec.fusion.model_copy(update={"early_gradients": False})})

    @cache
    def lacking_bytes(layout: Layout) -> float:
        applied = layout.applied_to(spec)
        try:
            check_splits(applied, sizes)
        except UserError:
            return math.inf
        return max(0.0, trainer_peak(applied, sizes, hardware) - _ROOM_TO_SPARE * hardware.memory)

    @cache
    def cost(layout: Layout) -> float:
        seconds = simulate_updates(layout.applied_to(spec), costs, forecaster.steps[-1]).seconds
        complexity = layout.is_fully_sharded + math.log2(layout.actor.ranks * layout.critic.ranks) / 2
        return seconds * (1 + _LEAST_GAIN * (complexity + (layout.actor != layout.critic)))

    def best(layouts: Sequence[Layout]) -> Layout:
        """Splitting far beyond what memory needs adds only bubbles, and takes long to simulate."""
        if not (fitting := [layout for layout in layouts if not lacking_bytes(layout)]):
            return min(layouts, key=lacking_bytes)
        least = min(layout.actor.ranks + layout.critic.ranks for layout in fitting)
        return min((each for each in fitting if each.actor.ranks + each.critic.ranks <= 2 * least), key=cost)

    trainer = spec.workers.trainer
    tensors = _TENSOR if trainer.uses_megatron or (hardware.is_gpu and not trainer.backend) else (1,)
    every = (Split(stages, tensor) for stages in range(1, _MOST_STAGES + 1) for tensor in tensors)
    splits = [split for split in every if whole.trainer % split.ranks == 0]
    split = best([whole._replace(actor=each, critic=each) for each in splits])
    if sizes.critic and sizes.critic[0].size != sizes.actor.size:  # the smaller model may do with less
        smaller = "critic" if sizes.critic[0].parameters < sizes.actor.parameters else "actor"
        options = (each for each in splits if split.actor.ranks % each.ranks == 0)
        split = best(
            [split._replace(critic=each) if smaller == "critic" else split._replace(actor=each) for each in options]
        )
    if whole.trainer > 1 and trainer.fully_sharded is not False and trainer.backend != "megatron":
        split = min(
            split,
            whole._replace(is_fully_sharded=True),
            key=lambda each: (lacking_bytes(each), 0 if lacking_bytes(each) else cost(each)),
        )
    return list(dict.fromkeys([split] if lacking_bytes(whole) else [whole, split]))
