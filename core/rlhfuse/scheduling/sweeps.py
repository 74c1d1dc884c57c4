"""The annealer's inner loop, compiled by numba.

A sweep goes through the schedule in time order. For each task it knows the longest path up to it, from this sweep, and
the longest path after it, from the last one, which went the other way. That tells in constant time what swapping two
neighbours does to the paths through them, so one pass over the tasks tries a swap at every one.

The sweep is one function because a call that passes arrays costs numba as much as a swap does.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Numbers = NDArray[np.uint32]
_Function = TypeVar("_Function", bound=Callable[..., object])


class Tasks(NamedTuple):
    """By task. The number after the last task's stands for none, and has a row too."""

    costs: Floats
    growths: Floats
    streams: Numbers
    """Tasks of one stream differ only in their micro-batch, and keep their order."""
    lanes: Numbers
    """The first, and the one after the last."""
    links: Numbers
    """First by direction: the two tasks at most that each needs, and those that need it."""
    delays: Floats
    """On each link."""


class State(NamedTuple):
    queues: Numbers
    """Each lane's tasks in order, with two of none around each lane."""
    fronts: NDArray[np.int64]
    """Where in `queues` each lane is."""
    paths: Floats
    """First by direction: the longest path from that end up to and including each task."""
    order: Numbers
    by_lane: Floats
    """Three rows of scratch space."""


class Heat(NamedTuple):
    """A swap is made if its harm is less than an exponential draw, and it breaks no limit."""

    time_target: float
    """Paths within this are not critical, and swaps among them do no harm."""
    time_weight: float
    time_limit: float
    memory_target: float
    memory_weight: float
    memory_limit: float
    pull_weight: float
    first: int
    last: int
    """Only the tasks between these places in the order may move."""


def _compiled(function: _Function) -> _Function:
    try:
        return cast(_Function, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # there is no folder where the cache can be written
        return cast(_Function, numba.njit(nogil=True)(function))


@_compiled
def sweep(tasks: Tasks, state: State, heat: Heat, pulls: Floats, draws: Floats, side: int) -> tuple[float, float]:
    """From the start if `side` is 0, and from the end if it is 1. Returns the makespan and the peak memory.

    `pulls` draws tasks towards the start.
    """
    costs, growths, streams, lanes, links, delays = tasks
    queues, fronts, paths, order, by_lane = state
    leaders, leads, ends = links[side], delays[side], paths[side]
    followers, lags, tails = links[1 - side], delays[1 - side], paths[1 - side]
    clocks, memory, finishes = by_lane[0], by_lane[1], by_lane[2]
    none, step, stale = len(order), 1 - 2 * side, -1.0
    for number in range(none):
        ends[number] = math.inf
    for lane in range(len(fronts)):
        clocks[lane], memory[lane], finishes[lane] = 0.0, 0.0, stale
    makespan = peak = 0.0

    for done in range(none):
        # Of the tasks that are ready, the one that would end first.
        here, end = 0, math.inf
        for lane in range(len(fronts)):
            if finishes[lane] == stale:
                front = queues[fronts[lane]]
                start = max(ends[leaders[front, 0]] + leads[front, 0], ends[leaders[front, 1]] + leads[front, 1])
                for other in range(lanes[front, 0], lanes[front, 1]):
                    start = max(start, clocks[other] if queues[fronts[other]] == front else math.inf)
                finishes[lane] = start + costs[front] if front != none else math.inf
            if finishes[lane] < end:
                here, end = lane, finishes[lane]
        task, place = queues[fronts[here]], none - 1 - done if side else done

        # The task behind it may go first.
        width = lanes[task, 1] - lanes[task, 0]
        if width > 1:  # any lane, by the draw's low digits, which say nothing about its size
            here = int(np.int64(lanes[task, 0]) + int(draws[done] * 1e6) % np.int64(width))
        rival = queues[fronts[here] + step]
        ready = max(ends[leaders[rival, 0]] + leads[rival, 0], ends[leaders[rival, 1]] + leads[rival, 1])
        if heat.first <= place <= heat.last and ready < math.inf and rival != none and streams[rival] != streams[task]:
            rival_tail = max(tails[followers[rival, 0]] + lags[rival, 0], tails[followers[rival, 1]] + lags[rival, 1])
            task_tail = max(tails[followers[task, 0]] + lags[task, 0], tails[followers[task, 1]] + lags[task, 1])
            harm = heat.pull_weight * step * (pulls[task] - pulls[rival])
            for lane in range(lanes[rival, 0], lanes[rival, 1]):
                first, second = queues[fronts[lane]], queues[fronts[lane] + step]
                ready = max(ready, clocks[lane])
                was, level = memory[lane] + step * growths[task], memory[lane] + step * growths[rival]
                if first == rival:
                    rival_tail = max(rival_tail, tails[second])
                elif first == task and second == rival and level <= max(was, heat.memory_limit):
                    harm += heat.memory_weight * (max(level, heat.memory_target) - max(was, heat.memory_target))
                else:
                    harm = math.inf
            for lane in range(lanes[task, 0], lanes[task, 1]):
                second = queues[fronts[lane] + step]
                task_tail = max(task_tail, tails[queues[fronts[lane] + 2 * step] if second == rival else second])
            start, rival_end = end - costs[task], ready + costs[rival]
            old = max(start + tails[task], ready + tails[rival])
            new = max(rival_end + rival_tail, max(start, rival_end) + costs[task] + task_tail)
            harm += heat.time_weight * (max(new, heat.time_target) - max(old, heat.time_target))
            if harm < draws[done] and new <= max(old, heat.time_limit):
                tails[task] = costs[task] + task_tail
                for lane in range(lanes[task, 0], lanes[task, 1]):
                    finishes[lane] = stale
                    if queues[fronts[lane] + step] == rival:
                        queues[fronts[lane]], queues[fronts[lane] + step] = rival, task
                task, end = rival, rival_end

        order[place], ends[task], makespan = task, end, max(makespan, end)
        for lane in range(lanes[task, 0], lanes[task, 1]):
            fronts[lane] += step
            clocks[lane], finishes[lane] = end, stale
            memory[lane] += step * growths[task]
            peak = max(peak, memory[lane])
        finishes[lanes[followers[task, 0], 0]] = finishes[lanes[followers[task, 1], 0]] = stale

    for lane in range(len(fronts)):
        fronts[lane] -= step  # onto its last task, where the next sweep begins
    return makespan, peak
