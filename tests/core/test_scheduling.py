"""The schedule search, against a replay and an exhaustive search of this file's own."""

import itertools
import math
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhfuse.errors import UserError
from rlhfuse.scheduling.bound import least_memory, lower_bound
from rlhfuse.scheduling.graph import Graph
from rlhfuse.scheduling.groups import fused_groups
from rlhfuse.scheduling.merging import Merged
from rlhfuse.scheduling.problem import Op, Pipeline, Problem, Task
from rlhfuse.scheduling.replay import replay
from rlhfuse.scheduling.search import search
from rlhfuse.scheduling.serial import serial
from rlhfuse.scheduling.starts import larger_first
from rlhfuse.scheduling.sweeps import Heat
from rlhfuse.scheduling.walk import Walk

F, B, W = Op
AMPLE = 1e6  # seconds, so that only the count of sweeps ends a search


def even(model, devices, microbatches, forward, activation=1.0, width=1):
    costs = np.full((microbatches, len(devices)), float(forward))
    stages = [range(device, device + width) for device in devices]
    return Pipeline(model, stages, costs, costs, costs, np.full(costs.shape, activation), np.zeros(costs.shape))


def opposed(microbatches=8, **settings):
    """A model of eight stages, against two pipelines of one with four."""
    smaller = [even(1, range(last, last - 4, -1), microbatches // 2, 4, 2.0) for last in (3, 7)]
    return Problem(8, [even(0, range(8), microbatches, 5, 1.95), *smaller], **settings)


@st.composite
def problems(draw, most_devices=8, most_microbatches=5, most_pipelines=4):
    devices = draw(st.sampled_from([count for count in (1, 2, 4, 8) if count <= most_devices]))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    pipelines = []
    for _ in range(draw(st.integers(1, most_pipelines))):
        width = draw(st.sampled_from([width for width in (1, 2, 4) if width <= devices]))
        firsts = draw(st.lists(st.sampled_from(range(0, devices, width)), min_size=1, max_size=devices // width))
        shape = draw(st.integers(0, most_microbatches)), len(firsts)
        tables = random.uniform(0, 3, (5, *shape)) * (random.random((5, *shape)) >= draw(st.sampled_from([0, 0.3, 1])))
        pipelines.append(Pipeline(draw(st.integers(0, 1)), [range(first, first + width) for first in firsts], *tables))
    return Problem(devices, pipelines, draw(st.booleans()))


def described(problem):
    """For each task: its devices, cost, change in memory, and the task that it waits for with the delay."""
    tasks = {}
    for index, pipeline in enumerate(problem.pipelines):
        for batch, stage in np.ndindex(pipeline.forward.shape):
            cell, devices = (batch, stage), pipeline.devices[stage]
            here, held = (index, batch, stage), pipeline.activation[cell]
            before = ((index, batch, stage - 1, F), pipeline.send[batch, stage - 1]) if stage else (None, 0)
            is_last = stage == len(pipeline.devices) - 1
            after = ((*here, F), 0) if is_last else ((index, batch, stage + 1, B), pipeline.send[cell])
            tasks[*here, F] = devices, pipeline.forward[cell], held, *before
            if problem.splits_backward:
                tasks[*here, B] = devices, pipeline.backward[cell], 0, *after
                tasks[*here, W] = devices, pipeline.weights[cell], -held, (*here, B), 0
            else:
                tasks[*here, B] = devices, pipeline.backward[cell] + pipeline.weights[cell], -held, *after
    return tasks


def measured(problem, order):
    """Makespan and peak memory. Fails unless the order is valid."""
    tasks = described(problem)
    assert sorted(order) == sorted(tasks)
    ends, ran, peak = {None: 0}, defaultdict(list), 0
    for task in order:
        devices, cost, _, need, delay = tasks[task]
        ends[task] = cost + max(
            [ends[need] + delay, *(ends[other] for device in devices for other in ran[device][-1:])]
        )
        for device in devices:
            ran[device].append(task)
            peak = max(peak, sum(tasks[other][2] for other in ran[device]))
    return max(ends.values()), peak


def optimum(problem):
    """Of every order, also those that take micro-batches out of turn."""
    tasks = described(problem)

    def finish(ends, clocks, earliest):
        best = max(clocks) if len(ends) > len(tasks) else math.inf
        for task, (devices, cost, _, need, delay) in tasks.items():
            if task not in ends and need in ends:
                start = max(ends[need] + delay, *(clocks[device] for device in devices))
                if start >= earliest:  # every schedule has an order by start
                    later = [start + cost if device in devices else clock for device, clock in enumerate(clocks)]
                    best = min(best, finish(ends | {task: start + cost}, later, start))
        return best

    return finish({None: 0}, [0] * problem.devices, 0)


def assert_sound(problem, schedule):
    assert (schedule.makespan, schedule.peak_memory) == pytest.approx(measured(problem, schedule.tasks))
    turns = defaultdict(itertools.count)
    assert all(task.microbatch == next(turns[task.pipeline, task.stage, task.op]) for task in schedule.tasks)


@given(problems(), st.sampled_from([0, AMPLE]), st.sampled_from([1, 1.5, 2.5, 4, math.inf]))
def test_a_search_is_valid_fits_and_lies_between_the_bound_and_serial(problem, seconds, room):
    problem = replace(problem, max_memory=room * (least_memory(problem) or 1))
    found, baseline = search(problem, seconds, sweeps=200), serial(problem)
    assert_sound(problem, found)
    assert found.peak_memory <= problem.max_memory + 1e-6
    assert found.makespan >= lower_bound(problem) - 1e-6
    if baseline.peak_memory <= problem.max_memory:
        assert found.makespan <= baseline.makespan + 1e-6


@given(problems())
def test_the_baselines_are_valid(problem):
    assert_sound(problem, larger_first(problem))
    assert_sound(problem, replay(problem, serial(problem).tasks))


@given(problems(), st.booleans())
def test_a_sweep_reports_the_order_that_it_leaves_and_keeps_its_limits(problem, is_limited):
    for group in fused_groups(problem):
        graph, random = Graph.of(group.problem), np.random.default_rng(0)
        start = graph.timed(serial(group.problem).tasks)
        slowest, fullest = (start.makespan, start.peak_memory) if is_limited else (math.inf, math.inf)
        walk = Walk(graph, random)
        walk.start(start.order)
        for _ in range(6):
            heat = Heat(0.0, 0.0, slowest, 0.0, 0.0, fullest, 1.0, 0, len(graph.tasks))
            makespan, peak = walk.step(heat, random.normal(size=len(graph.tasks)))
            assert (makespan, peak) == pytest.approx(measured(group.problem, [graph.tasks[n] for n in walk.order]))
            assert makespan <= slowest + 1e-6 and peak <= fullest + 1e-6


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_is_below_the_optimum(seed):
    random, splits = np.random.default_rng(seed), seed % 3 == 0
    first = Pipeline(0, [range(1), range(1, 2)], *random.uniform(0, 3, (5, 1 if splits else 2, 2)))
    stages = [range(2)] if seed % 2 else [range(1, 2), range(1)]
    problem = Problem(2, [first, Pipeline(1, stages, *random.uniform(0, 3, (5, 1, len(stages))))], splits)
    assert lower_bound(problem) <= optimum(problem) + 1e-9


def test_serial_is_one_forward_one_backward_with_a_barrier():
    schedule = serial(opposed())
    assert schedule.makespan == (8 + 7) * 15 + (4 + 3) * 12
    assert schedule.peak_memory == pytest.approx(8 * 1.95)
    split = serial(Problem(2, [even(0, range(2), 3, 1)], splits_backward=True))
    assert "".join(task.op for task in split.tasks if task.stage == 0) == "FFBWFBWBW"


def test_the_smaller_model_hides_in_the_larger_ones_bubbles_at_no_cost_in_memory():
    problem = opposed(max_memory=15.6)  # eight times 1.95 is a little more, in floats
    assert search(problem, AMPLE, sweeps=100_000).makespan == lower_bound(problem) == (8 + 7) * 15


def test_a_search_ends_by_itself_at_the_bound_and_then_saves_memory():
    problem = opposed(16)
    found, greedy = search(problem, AMPLE), search(problem, 0)
    assert found.makespan == lower_bound(problem) == 16 * 15 + 8 * 12 + 3 * 12
    assert found.peak_memory < greedy.peak_memory


@pytest.mark.parametrize("seconds", [0, AMPLE])
def test_one_model_with_split_backward_has_no_bubble_but_the_first(seconds):
    problem = Problem(4, [even(0, range(4), 8, 1)], splits_backward=True, max_memory=4)
    assert search(problem, seconds, sweeps=2000).makespan == 8 * 3 + 3


def test_a_seed_and_a_count_of_sweeps_fix_the_result():
    first, again, other = (search(opposed(16, max_memory=16), AMPLE, seed, sweeps=300) for seed in (1, 1, 2))
    assert first == again != other


def test_identical_groups_are_solved_once():
    pipelines = [even(0, range(first, first + 2), 4, 2) for first in (0, 2, 4)]
    pipelines += [even(1, range(last, last - 2, -1), count, 1) for last, count in ((1, 4), (3, 3), (5, 4))]
    problem = Problem(6, pipelines)
    assert [group.copies for group in fused_groups(problem)] == [[[0, 3], [2, 5]], [[1, 4]]]
    assert_sound(problem, search(problem, AMPLE, sweeps=100))


def test_narrow_stages_merge_to_the_wider_models_width():
    problem = Problem(8, [even(0, range(0, 8, 2), 8, 5, width=2), even(1, range(7, -1, -1), 8, 2)])
    assert Merged.of(problem).parts == [[[0], [1], [2], [3]], [[0, 1], [2, 3], [4, 5], [6, 7]]]
    assert search(problem, AMPLE, sweeps=2000).makespan <= 1.02 * lower_bound(problem)


def test_a_cap_that_nothing_fits_is_refused_with_the_least_that_does():
    with pytest.raises(UserError, match=r"the least that one needs is 2$"):
        search(opposed(max_memory=1.99), 0)


@pytest.mark.parametrize("cost", [math.nan, math.inf, -1])
def test_impossible_costs_never_reach_the_compiled_loop(cost):
    with pytest.raises(ValueError, match="finite"):
        search(Problem(2, [even(0, range(2), 2, cost)]), AMPLE)


@pytest.mark.parametrize(
    ("ops", "complaint"), [([F], "missing"), ([F, F, B], "repeated"), ([B, F], "before"), ([F, B, W], "not part")]
)
def test_replay_refuses_a_wrong_order(ops, complaint):
    with pytest.raises(ValueError, match=complaint):
        replay(Problem(1, [even(0, [0], 1, 1)]), [Task(0, 0, 0, op) for op in ops])


SCRIPT = """
import sys, numpy
from rlhfuse.scheduling.problem import Pipeline, Problem
from rlhfuse.scheduling.search import search
problem = Problem(2, [Pipeline(0, [range(1), range(1, 2)], *numpy.ones((5, 2, 2)))])
search(problem, 0)
assert "numba" not in sys.modules
from numba.core import caching
caching.CacheImpl._locator_classes = []  # what numba finds where no folder can be written
assert search(problem, 1e6).makespan == 11
"""


def test_numba_is_needed_only_for_annealing_and_needs_no_cache():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
