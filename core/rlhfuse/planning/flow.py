"""What each worker does next, from the first token of a round to its last early gradient.

It reads no clock and calls no worker: the coordinator and the simulator both tell it what has happened.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlhfuse.planning.batching import balance
from rlhfuse.planning.costs import Costs
from rlhfuse.planning.migration import Limits, Move, gather
from rlhfuse.planning.shares import level, share_out, take
from rlhfuse.planning.topology import Role, plan_workers, runs_scoring_models
from rlhfuse.planning.work import Activity, Part, Work, one_pass
from rlhfuse.spec.job import JobSpec

_MOST_OVERLAPPING_CALLS = 1024  # each holds threads of its worker


class Task(NamedTuple):
    worker: int
    activity: Activity
    parts: Sequence[Part]

    @property
    def completion_tokens(self) -> int:
        return sum(sum(part.lengths.values()) for part in self.parts)

    @property
    def work(self) -> Work:
        if self.activity is Activity.FUNCTIONS:
            return Work(1, sum(len(part.lengths) for part in self.parts))
        return one_pass(self.parts)


class Flow:
    def __init__(
        self, spec: JobSpec, costs: Costs, prompts: Mapping[int, int], on_scored: Callable[[int], Collection[int]]
    ) -> None:
        """`prompts` has each group's prompt length. `on_scored` gives the members whose gradient can be taken now."""
        self._spec, self._costs, self._prompts, self._on_scored = spec, costs, prompts, on_scored
        plans = list(enumerate(plan_workers(spec.workers)))
        generators = [index for index, plan in plans if Role.GENERATION in plan.roles]
        self._able = {
            # Trainers come first in the plans, and last here, because they alone can take gradients instead.
            Activity.SCORE: [index for index, plan in reversed(plans) if runs_scoring_models(plan.roles, spec)],
            Activity.FUNCTIONS: [i for i, plan in plans if Role.REWARD in plan.roles and spec.reward_functions],
            Activity.GRADIENT: [index for index, plan in plans if Role.TRAINER in plan.roles],
        }
        self._scoring = [kind for kind in (Activity.SCORE, Activity.FUNCTIONS) if self._able[kind]]
        self._waiting: dict[Activity, dict[int, Part]] = {activity: {} for activity in self._able}
        # Of the groups that wait for scores. They are marked as samples finish, so that no event looks at them all.
        self._whole, self._heavy = set[int](), set[int]()

        size, longest = spec.algorithm.group_size, spec.sampling.max_new_tokens
        shares = balance(list(prompts), lambda group: prompts[group] + longest, len(generators))
        self.placement = {worker: groups for worker, groups in zip(generators, shares, strict=True) if groups}
        self._held = {worker: dict.fromkeys(groups, size) for worker, groups in self.placement.items()}
        self._holder = {group: worker for worker, groups in self.placement.items() for group in groups}
        self._lengths: dict[int, dict[int, int]] = {group: {} for group in prompts}
        self._scores_due = dict.fromkeys(prompts, size * len(self._scoring))
        self.unfinished = size * len(prompts)
        self._longest_so_far = self._unscored_tokens = 0
        self._has_gathered = False
        self._busy_until: dict[int, float] = {}
        self._calls = Counter[int]()

    @property
    def is_done(self) -> bool:
        return not (self._scores_due or self._busy_until or self._waiting[Activity.GRADIENT])

    def finish(self, group: int, member: int, length: int) -> None:
        lengths, holder = self._lengths[group], self._holder[group]
        lengths[member] = length
        self.unfinished -= 1
        self._unscored_tokens += length
        self._longest_so_far = max(self._longest_so_far, length)
        self._held[holder][group] -= 1
        if self._is_whole(group):
            self._let_go(holder, group)
            if self._able[Activity.FUNCTIONS]:  # a function always sees a whole group
                self._waiting[Activity.FUNCTIONS][group] = Part(group, self._prompts[group], lengths)
        if self._able[Activity.SCORE]:
            pool = self._waiting[Activity.SCORE]
            earlier = pool[group].lengths if group in pool else {}
            pool[group] = Part(group, self._prompts[group], {**earlier, member: length})
            if self._is_whole(group):
                self._whole.add(group)
            (self._heavy.add if self._outweighs_its_prompt(pool[group]) else self._heavy.discard)(group)

    def due_moves(self, ratio: float) -> list[Move]:
        """Once a round at most. A source takes no task until it is `released`."""
        spec = self._spec
        if self._has_gathered or self.unfinished >= ratio * len(self._prompts) * spec.algorithm.group_size:
            return []
        prompt = max((self._prompts[group] for groups in self._held.values() for group in groups), default=0)
        limits = Limits.of(self._costs, prompt, spec.sampling.max_new_tokens, spec.workers.generation.max_batch_size)
        moves = gather(self._held, limits)
        self._has_gathered = bool(moves) or len(self._held) < 2  # what does not fit in memory yet may fit later
        for source, destinations in moves:
            for group, destination in destinations.items():
                self._held[destination][group], self._holder[group] = self._let_go(source, group), destination
            self._busy_until[source] = -math.inf
        return moves

    def release(self, source: int) -> None:
        del self._busy_until[source]

    def next_tasks(self, now: float) -> list[Task]:
        if self._spec.fusion.inter_stage:
            return [*self._function_calls(), *self._device_tasks(now)]
        tasks = []
        for activity in () if self.unfinished else self._scoring:
            workers, parts = self._able[activity], list(self._waiting[activity].values())
            self._waiting[activity] = {}
            if activity is Activity.FUNCTIONS:
                shares = balance(sorted(parts, key=lambda part: part.group), lambda _: 1, len(workers))
            else:
                shares = share_out(parts, len(workers))
            tasks += [
                self._start(Task(w, activity, share), now) for w, share in zip(workers, shares, strict=True) if share
            ]
        return tasks

    def complete(self, task: Task) -> None:
        if task.activity is Activity.FUNCTIONS:
            self._calls[task.worker] -= 1
        else:
            self.release(task.worker)
        for part in task.parts if task.activity is not Activity.GRADIENT else ():
            self._scores_due[part.group] -= len(part.lengths)
            if not self._scores_due[part.group]:
                del self._scores_due[part.group]
                whole = Part(part.group, part.prompt, self._lengths[part.group])
                self._unscored_tokens -= sum(whole.lengths.values())
                if members := self._on_scored(part.group):
                    self._waiting[Activity.GRADIENT][part.group] = whole.only(members)

    def _function_calls(self) -> Iterator[Task]:
        """These need no device, so a worker makes them while it decodes."""
        pool, workers = self._waiting[Activity.FUNCTIONS], self._able[Activity.FUNCTIONS]
        most = _MOST_OVERLAPPING_CALLS if self._costs.hardware.overlaps_functions else 1
        if not pool or self._calls.total() == most * len(workers):
            return
        ready = sorted(pool)
        count = math.ceil(len(ready) / len(workers))
        for worker in sorted(workers, key=self._calls.__getitem__):
            if ready and self._calls[worker] < most:
                yield self._start(Task(worker, Activity.FUNCTIONS, [pool.pop(group) for group in ready[:count]]), 0)
                del ready[:count]

    def _device_tasks(self, now: float) -> Iterator[Task]:
        """Scores that complete a group come first, as they release its gradient. Other scores fill spare time."""
        yield from self._hand_out(Activity.SCORE, self._whole, now)
        yield from self._hand_out(Activity.GRADIENT, self._waiting[Activity.GRADIENT], now)
        yield from self._hand_out(Activity.SCORE, self._heavy, now)

    def _hand_out(self, activity: Activity, groups: Collection[int], now: float) -> Iterator[Task]:
        pool, able, rate = self._waiting[activity], self._able[activity], self._costs.rates[activity]
        if not groups:
            return
        free = [worker for worker in able if worker not in self._held and worker not in self._busy_until]
        ready = {group: pool[group] for group in sorted(groups)} if free else {}
        if not ready:
            return
        # Work that is still on its way counts too, so that a worker takes its share of all of it in one task.
        coming = self.unfinished * self._longest_so_far
        if activity is Activity.GRADIENT:
            coming = (coming + self._unscored_tokens) // self._spec.training.mini_batches
        seconds = rate.seconds(Work.total(part.work for part in pool.values())) + coming * rate.per_unit
        for group in ready:
            del pool[group]
        for worker in free:
            if ready:
                waits = (max(0, self._busy_until.get(other, now) - now - rate.per_call) for other in able)
                parts = take(ready, level(seconds, waits), rate, may_split=not self.unfinished)
                seconds -= rate.seconds(Work.total(part.work for part in parts))
                for marked in (self._whole, self._heavy) if activity is Activity.SCORE else ():
                    marked -= {part.group for part in parts} - ready.keys()
                yield self._start(Task(worker, activity, parts), now)
        pool.update(ready)

    def _start(self, task: Task, now: float) -> Task:
        if task.activity is Activity.FUNCTIONS:
            self._calls[task.worker] += 1
        else:
            self._busy_until[task.worker] = now + self._costs.seconds(task.activity, task.work)
        return task

    def _is_whole(self, group: int) -> bool:
        return len(self._lengths[group]) == self._spec.algorithm.group_size

    def _outweighs_its_prompt(self, part: Part) -> bool:
        """The rest of the group will need the prompt's pass again."""
        rate = self._costs.rates[Activity.SCORE]
        return rate.seconds(part.work) >= rate.per_call + 2 * rate.seconds(Work.of_sequence(part.prompt))

    def _let_go(self, worker: int, group: int) -> int:
        samples = self._held[worker].pop(group)
        if not self._held[worker]:
            del self._held[worker]
        return samples
