"""The time and memory that a model's micro-batches take on each of its stages."""

from collections.abc import Callable, Sequence

import numpy as np

from rlhfuse.planning.costs import MASTER_WEIGHT_BYTES, Costs
from rlhfuse.planning.grid import Grid, grids
from rlhfuse.planning.memory import optimizer_sharers, saved_bytes_per_token
from rlhfuse.planning.micro_batches import MicroBatch
from rlhfuse.planning.program import MODELS
from rlhfuse.planning.work import Activity, Phase, Work
from rlhfuse.scheduling.problem import Pipeline, Table
from rlhfuse.spec.job import JobSpec

_SUMS_PER_LAYER = 2  # over the ranks that share its matrices, in each direction


def pipeline_of(
    model: str, grid: Grid, replica: int, batches: Sequence[MicroBatch], costs: Costs, *, splits_backward: bool
) -> Pipeline:
    network, link = costs.sizes.trained[model], costs.rates[Activity.REDUCE]
    size = network.size
    shares = np.array([len(layers) / size.layers for layers in network.stage_layers(grid.stages)])
    is_last = np.arange(grid.stages) == grid.stages - 1

    def table(per_batch: Callable[[MicroBatch], float], per_stage: Table) -> Table:
        return np.outer([per_batch(batch) for batch in batches], per_stage)

    def seconds(phase: Phase, per_stage: Table = shares) -> Table:
        return table(lambda batch: costs.seconds(phase.of(model), batch.work(phase)), per_stage / grid.tensor)

    def rows(per_stage: Table) -> Table:
        return table(lambda batch: batch.rows(Phase.FORWARD), per_stage)

    row_seconds = size.hidden * costs.hardware.element_bytes * link.per_unit
    is_unmeasured = not costs.includes_collectives
    sums = rows(is_unmeasured * shares * size.layers * _SUMS_PER_LAYER * row_seconds * (1 - 1 / grid.tensor))
    # FSDP2 gathers the layers for each pass, and scatters their gradients, while it computes.
    gathering = is_unmeasured * grid.is_fully_sharded * size.body * MASTER_WEIGHT_BYTES * link.per_unit / 2
    backward = seconds(Phase.INPUT_GRADIENT if splits_backward else Phase.BACKWARD).clip(2 * gathering)
    return Pipeline(
        model=MODELS.index(model),
        devices=[grid.of_stage(replica, stage) for stage in range(grid.stages)],
        forward=seconds(Phase.FORWARD).clip(gathering) + sums,
        backward=backward + sums + seconds(Phase.LOSS, 1.0 * is_last),
        weights=seconds(Phase.WEIGHT_GRADIENT) * splits_backward,
        activation=rows(shares * saved_bytes_per_token(network, costs.hardware) / grid.tensor),
        send=rows(~is_last * size.hidden * MASTER_WEIGHT_BYTES * link.per_unit / 2),
    )


def applying_seconds(spec: JobSpec, costs: Costs) -> float:
    """Summing an update's gradients over ranks, and the optimizers' step."""
    seconds = 0.0
    for model, grid in grids(spec).items():
        network, per_parameter = costs.sizes.trained[model], MASTER_WEIGHT_BYTES / grid.tensor
        held = per_parameter * max(network.stage_parameters(grid.stages))
        is_tied = grid.stages > 1 and network.has_logits and network.size.is_tied
        is_summed = grid.replicas > 1 and not grid.is_fully_sharded  # or in the backward passes
        if summed := is_summed * held + is_tied * per_parameter * network.size.embeddings:
            seconds += costs.seconds(Activity.REDUCE, Work(1, summed))
        seconds += costs.seconds(Activity.OPTIMIZE, Work(1, held / optimizer_sharers(spec, grid, costs.hardware)))
    return seconds
