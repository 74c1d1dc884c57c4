"""What ranks are told to do: micro-batches, stages, and messages that cannot hang."""

import math
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import making
from rlhfuse.planning import schedule_cache
from rlhfuse.planning.costs import Costs, Hardware
from rlhfuse.planning.memory import sharded_if_needed
from rlhfuse.planning.micro_batches import cut, cut_into_single_passes
from rlhfuse.planning.pipelines import plan_update
from rlhfuse.planning.program import PROGRAM_JSON, Action
from rlhfuse.planning.sizes import JobSizes, ModelSize, Network
from rlhfuse.planning.work import Activity, Part, Phase, Span, Work
from rlhfuse.scheduling.search import search

SIZE = ModelSize(layers=32, hidden=4096, mlp=3 * 11008, query_width=4096, cache_width=4096, vocabulary=32000)
SIZES = JobSizes(Network(SIZE, True), [Network(SIZE, False)], [])
GPU = Hardware(1e15, 3e12, 1e11, 80e9)
COSTS = Costs.estimated(SIZES, GPU, 0)
EIGHT_PACKS = {model: [Part(index, 96, {0: 4000}) for index in range(8)] for model in ("actor", "critic")}
GREEDY = partial(search, seconds=0)
PARTS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=4)), max_size=8).map(
    lambda groups: [Part(index, prompt, dict(enumerate(lengths))) for index, (prompt, lengths) in enumerate(groups)]
)
SPLITS = st.sampled_from([(stages, tensor) for stages in (1, 2, 4, 8) for tensor in (1, 2, 4) if stages * tensor <= 8])


def ppo(trainer, **changes):
    return making.spec(algorithm={"name": "ppo"}, workers={"trainer": trainer}, **changes)


def samples_in(parts):
    return Counter((part.group, member) for part in parts for member in part.lengths)


@given(PARTS, st.integers(1, 100))
def test_each_sample_and_each_prompt_is_in_one_pass(parts, budget):
    batches = cut(parts, budget)
    assert samples_in(part for batch in batches for part in batch.parts) == samples_in(parts)
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        assert sum(b.rows(phase) for b in batches) == sum(p.prompt - 1 + sum(p.lengths.values()) for p in parts)
    for batch in batches:
        assert batch.completion_tokens + sum(batch.inline.values()) <= budget or samples_in(batch.parts).total() == 1
    single = cut_into_single_passes(parts, budget)
    assert samples_in(part for batch in single for part in batch.parts) == samples_in(parts)


def run_with_blocking_sends(plan):
    """No tags and no buffers: a message, or a task of several ranks, waits until all its ranks have reached it."""
    queues = [deque(program.instructions) for program in plan.programs()]
    held, finished = set(), Counter()

    def party(rank, instruction):
        if instruction.action is not Action.RUN:
            other = Action.SEND if instruction.action is Action.RECEIVE else Action.RECEIVE
            return {rank: instruction, instruction.peer: instruction._replace(action=other, peer=rank)}
        grid = plan.grids[instruction.model]
        return dict.fromkeys(grid.of_stage(*grid.position(rank)[:2]), instruction)

    while any(queues):
        parties = (party(rank, queue[0]) for rank, queue in enumerate(queues) if queue)
        ready = next((p for p in parties if all(queues[r] and queues[r][0] == own for r, own in p.items())), None)
        assert ready, "the ranks wait for each other"
        for rank, (action, model, index, phase, _) in ready.items():
            queues[rank].popleft()
            grid, task = plan.grids[model], (rank, model, index, phase)
            edge = 0 if phase is Phase.FORWARD else grid.stages - 1
            if action is Action.RECEIVE:
                held.add(task)
            elif action is Action.RUN:
                assert (task in held) == (phase is not Phase.WEIGHT_GRADIENT and grid.position(rank).stage != edge)
                assert finished[rank, model, phase] == index  # in order, which shared prompts need
                finished[rank, model, phase] += 1
            else:
                assert finished[rank, model, phase] == index + 1
    return finished


@given(PARTS, SPLITS, SPLITS, st.booleans())
def test_programs_end_under_blocking_sends(parts, actor, critic, is_fused):
    def fields(split):
        return dict(zip(("pipelineParallel", "tensorParallel"), split, strict=True))

    trainer = {"replicas": 8, **fields(actor), "critic": fields(critic)}
    spec = ppo(trainer, training={"microBatchTokens": 32}, fusion={"intraStage": is_fused})
    plan = plan_update(spec, COSTS, {"actor": parts[1:], "critic": parts}, math.inf, GREEDY)
    finished = run_with_blocking_sends(plan)
    for rank, program in enumerate(plan.programs()):
        assert PROGRAM_JSON.validate_json(PROGRAM_JSON.dump_json(program)) == program
        for model, batches in program.micro_batches.items():
            assert finished[rank, model, Phase.FORWARD] == len(batches)


def test_the_check_of_blocking_sends_sees_a_hang():
    parts = [Part(index, 4, {0: 9}) for index in range(4)]
    spec = ppo({"replicas": 2, "pipelineParallel": 2}, training={"microBatchTokens": 16})
    plan = plan_update(spec, COSTS, {"actor": parts, "critic": parts}, math.inf, GREEDY)

    class ReceivingWhenNeeded:
        grids = plan.grids

        def programs(self):
            for program in plan.programs():
                receives = {each[1:4]: each for each in program.instructions if each.action is Action.RECEIVE}
                rest = [each for each in program.instructions if each.action is not Action.RECEIVE]
                pairs = ([receives.get(each[1:4]) if each.action is Action.RUN else None, each] for each in rest)
                yield replace(program, instructions=[each for pair in pairs for each in pair if each])

    with pytest.raises(AssertionError, match="wait for each other"):
        run_with_blocking_sends(ReceivingWhenNeeded())


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([100, 32_000, 1_000_000]))
def test_stages_cover_the_layers(layers, stages, vocabulary):
    runs = Network(replace(SIZE, layers=layers, vocabulary=vocabulary), True).stage_layers(min(stages, layers))
    assert (len(runs), runs[0].start, runs[-1].stop) == (min(stages, layers), 0, layers)
    assert all(runs)
    assert all(before.stop == after.start for before, after in pairwise(runs))


def test_the_stage_with_the_logits_gets_fewer_layers():
    small = ModelSize(layers=30, hidden=576, mlp=3 * 1536, query_width=576, cache_width=192, vocabulary=49152)
    assert [list(map(len, Network(small, has_logits).stage_layers(2))) for has_logits in (True, False)] == [
        [18, 12],
        [15, 15],
    ]


def test_activations_stay_within_the_room_or_those_of_1f1b():
    def planned(room, is_fused=True):
        spec = ppo({"replicas": 4, "pipelineParallel": 4}, fusion={"intraStage": is_fused})
        return plan_update(spec, COSTS, EIGHT_PACKS, room, GREEDY).fused_groups[0][1]

    serial, tight, roomy = planned(0, False), planned(0), planned(math.inf)
    assert tight.peak_memory <= serial.peak_memory * (1 + 1e-9) < roomy.peak_memory <= 2.000001 * serial.peak_memory
    assert roomy.makespan < tight.makespan < serial.makespan


def test_a_schedule_is_kept_until_the_costs_change(monkeypatch):
    searches = []
    monkeypatch.setattr(schedule_cache, "search", lambda problem, _: searches.append(1) or GREEDY(problem))
    monkeypatch.setattr(schedule_cache, "_LEAST_SECONDS", math.inf)
    spec, cache = ppo({"replicas": 4, "pipelineParallel": 4}), schedule_cache.ScheduleCache(1)
    ((problem, first),) = plan_update(spec, COSTS, EIGHT_PACKS, math.inf, cache).fused_groups

    def scaled(pipeline, factor):
        return replace(
            pipeline, **{name: getattr(pipeline, name) * factor for name in ("forward", "backward", "weights", "send")}
        )

    slower = cache(replace(problem, pipelines=[scaled(pipeline, 2) for pipeline in problem.pipelines]))
    assert (len(searches), slower.tasks, slower.makespan) == (1, first.tasks, pytest.approx(2 * first.makespan))
    cache(replace(problem, pipelines=[replace(pipeline, send=pipeline.forward) for pipeline in problem.pipelines]))
    assert len(searches) == 2


def test_a_run_on_whole_models_tells_the_speed_of_pipeline_tasks():
    work = Work(1, 4000, 1e6)
    measured = COSTS.fitted([Span("", Activity.GRADIENT, 0, 7 * COSTS.seconds(Activity.GRADIENT, work), work)])
    assert measured.seconds(Activity.CRITIC_FORWARD, work) == pytest.approx(
        7 * COSTS.seconds(Activity.CRITIC_FORWARD, work)
    )


@pytest.mark.parametrize(
    ("trainer", "memory", "expected"),
    [
        ({}, 80e9, True),
        ({}, 800e9, None),
        ({"fullySharded": False}, 80e9, False),
        ({"pipelineParallel": 2}, 80e9, None),
    ],
)
def test_models_are_sharded_only_where_memory_needs_it(trainer, memory, expected):
    spec = sharded_if_needed(ppo({"replicas": 8} | trainer), SIZES, GPU._replace(memory=memory))
    assert spec.workers.trainer.fully_sharded is expected
    assert spec.workers.trainer.is_in_step == bool(expected or "pipelineParallel" in trainer)
