"""How long a step's updates take once its samples are scored."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rlhfuse.planning.batching import update_members
from rlhfuse.planning.costs import Costs
from rlhfuse.planning.grid import fused_groups
from rlhfuse.planning.pipelines import plan_update
from rlhfuse.planning.shares import share_out
from rlhfuse.planning.stage_costs import applying_seconds
from rlhfuse.planning.work import Activity, Part, one_pass
from rlhfuse.scheduling.search import search
from rlhfuse.spec.job import JobSpec


class Updates(NamedTuple):
    seconds: float
    busy_seconds: float
    """Summed over ranks."""


def simulate_updates(spec: JobSpec, costs: Costs, groups: Sequence[Part]) -> Updates:
    trainer, applying = spec.workers.trainer, applying_seconds(spec, costs)
    updates = [
        [groups[g].only(chosen) for g, chosen in members.items()] for members in update_members(spec, 1, len(groups))
    ]
    if trainer.is_in_step:  # planning takes a while, so one update stands for all
        gradients = [_in_step(spec, costs, updates[0])] * len(updates)
    else:
        gradients = [_apart(costs, parts, trainer.ranks) for parts in updates[spec.takes_early_gradients :]]
    return Updates(
        len(updates) * applying + sum(each.seconds for each in gradients),
        len(updates) * applying * trainer.ranks + sum(each.busy_seconds for each in gradients),
    )


def _apart(costs: Costs, parts: Sequence[Part], ranks: int) -> Updates:
    seconds = [costs.seconds(Activity.GRADIENT, one_pass(share)) for share in share_out(parts, ranks) if share]
    return Updates(max(seconds, default=0), sum(seconds))


def _in_step(spec: JobSpec, costs: Costs, parts: Sequence[Part]) -> Updates:
    """One fused group stands for all."""
    groups = fused_groups(spec)
    one = spec.with_trainer(replicas=spec.workers.trainer.ranks // groups, devices_per_replica=1)
    plan = plan_update(
        one, costs, dict.fromkeys(spec.trained, share_out(parts, groups)[0]), math.inf, partial(search, seconds=0)
    )
    pipelines = (pipeline for problem, _ in plan.fused_groups for pipeline in problem.pipelines)
    return Updates(
        plan.seconds,
        groups * sum(len(p.devices[0]) * float((p.forward + p.backward + p.weights).sum()) for p in pipelines),
    )
