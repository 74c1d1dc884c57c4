"""A discrete-event simulation of one step. The decisions are those of the running system; only the workers are not."""

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from rlhfuse.planning.batching import update_members
from rlhfuse.planning.costs import Costs
from rlhfuse.planning.flow import Flow, Task
from rlhfuse.planning.migration import Move, mechanism_for, transfer_of
from rlhfuse.planning.simulated_engine import SimulatedEngine
from rlhfuse.planning.simulated_updates import Updates, simulate_updates
from rlhfuse.planning.topology import copies_to_refresh, plan_workers
from rlhfuse.planning.work import Activity, Part, Work
from rlhfuse.spec.job import JobSpec


class Prediction(NamedTuple):
    step_seconds: float
    generated_seconds: float
    scored_seconds: float
    """Generation and scoring together."""
    idle_share: float
    migrated_samples: float


def simulate(spec: JobSpec, costs: Costs, steps: Sequence[Sequence[Part]], ratio: float) -> Prediction:
    """The mean over steps, each given as its groups' lengths."""
    return simulation(spec, costs, steps)(ratio)


def simulation(spec: JobSpec, costs: Costs, steps: Sequence[Sequence[Part]]) -> Callable[[float], Prediction]:
    """For several ratios. The updates that follow generation are the same for all."""
    steps = [[replace(part, group=index) for index, part in enumerate(groups)] for groups in steps]
    updates = [simulate_updates(spec, costs, groups) for groups in steps]

    def at(ratio: float) -> Prediction:
        predictions = [_Step(spec, costs, groups, ratio).run(own) for groups, own in zip(steps, updates, strict=True)]
        return Prediction(*(sum(values) / len(steps) for values in zip(*predictions, strict=True)))

    return at


class _Step:
    def __init__(self, spec: JobSpec, costs: Costs, groups: Sequence[Part], ratio: float) -> None:
        self._spec, self._costs, self._ratio = spec, costs, ratio * spec.fusion.inter_stage
        self._groups = groups
        self._early = next(update_members(spec, step=1, groups=len(groups))) if spec.takes_early_gradients else {}
        self._flow = Flow(spec, costs, {part.group: part.prompt for part in self._groups}, self._on_scored)
        longest = max(part.prompt for part in groups) / spec.algorithm.group_size + spec.sampling.max_new_tokens
        slots = min(spec.workers.generation.max_batch_size, int(costs.cache_tokens // longest))
        self._engines = {worker: SimulatedEngine(costs, self._groups, slots) for worker in self._flow.placement}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._now = self._generated_at = self._scored_at = self._busy_seconds = 0.0
        self._migrated = 0

    def run(self, updates: Updates) -> Prediction:
        unbegun = dict.fromkeys(range(self._spec.algorithm.group_size), 0)
        for worker, groups in self._flow.placement.items():
            self._submit(worker, [replace(self._groups[group], lengths=unbegun) for group in groups], False)
        while self._events:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
        self._now += updates.seconds
        self._busy_seconds += updates.busy_seconds
        self._sync()
        workers = len(plan_workers(self._spec.workers))
        busy = self._busy_seconds + sum(engine.busy_seconds for engine in self._engines.values())
        idle = max(0.0, 1 - busy / (workers * self._now))
        return Prediction(self._now, self._generated_at, self._scored_at, idle, self._migrated)

    def _at(self, time: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time, self._now), next(self._order), happen))

    def _on_scored(self, group: int) -> Collection[int]:
        self._scored_at = self._now
        return self._early.get(group, ())

    def _submit(self, worker: int, parts: Sequence[Part], are_cached: bool) -> None:
        self._engines[worker].submit(parts, self._now, are_cached=are_cached)
        self._await_finish(worker)

    def _await_finish(self, worker: int) -> None:
        if (due := self._engines[worker].next_finish) is not None:
            self._at(due, partial(self._finish, worker, due))

    def _finish(self, worker: int, due: float) -> None:
        if self._engines[worker].next_finish != due:  # samples have come or gone since
            return
        for sample in self._engines[worker].finish():
            self._flow.finish(*sample)
        self._generated_at = self._now
        self._await_finish(worker)
        for move in self._flow.due_moves(self._ratio):
            self._migrate(move)
        self._dispatch()

    def _migrate(self, move: Move) -> None:
        lifted, sent = self._engines[move.source].lift(self._now), self._now
        self._migrated += sum(len(part.lengths) for part in lifted)
        for destination in sorted(set(move.destinations.values())):
            parts = [part for part in lifted if move.destinations[part.group] == destination]
            by_cache = mechanism_for(parts, self._spec, self._costs) == "kvCache"
            sent += by_cache * self._costs.seconds(Activity.CACHE, transfer_of(parts, self._costs))
            self._at(sent if by_cache else self._now, partial(self._submit, destination, parts, by_cache))
        self._at(sent, partial(self._release, move.source))

    def _release(self, source: int) -> None:
        self._flow.release(source)
        self._dispatch()

    def _dispatch(self) -> None:
        for task in self._flow.next_tasks(self._now):
            seconds = self._costs.seconds(task.activity, task.work)
            self._busy_seconds += seconds * task.activity.uses_device
            self._at(self._now + seconds, partial(self._complete, task))

    def _complete(self, task: Task) -> None:
        self._flow.complete(task)
        self._dispatch()

    def _sync(self) -> None:
        """A trainer's link is shared by all who fetch from it."""
        receivers = sum(bool(copies_to_refresh(plan.roles, self._spec)) for plan in plan_workers(self._spec.workers))
        seconds = self._costs.seconds(Activity.WEIGHTS, Work(1, self._costs.weight_bytes))
        seconds *= math.ceil(receivers / self._spec.workers.trainer.ranks)
        self._busy_seconds += receivers * seconds
        self._now += seconds
