"""The decisions of inter-stage fusion, and the simulator that calls them."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import making
from rlhfuse.planning.costs import Costs, Hardware, Rate
from rlhfuse.planning.flow import Flow
from rlhfuse.planning.migration import Limits, Move, gather, mechanism_for
from rlhfuse.planning.shares import level, share_out
from rlhfuse.planning.simulator import simulate
from rlhfuse.planning.sizes import JobSizes, ModelSize, Network
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.tuning import quickest_ratio
from rlhfuse.planning.work import Activity, Part, Span, Work

FREE = Rate(0, 1e-12)
LENGTHS = st.lists(st.lists(st.integers(1, 40), min_size=3, max_size=3), min_size=1, max_size=6)
TWO = {"trainer": {"replicas": 2}}


def costs(cache_tokens=10**6, **rates):
    named = {Activity[name.upper()]: Rate(*rate) for name, rate in rates.items()}
    sizes = JobSizes(Network(ModelSize(1, 1, 1, 1, 1, 1), has_logits=True), [], [])
    return Costs(dict.fromkeys(Activity, FREE) | named, 1, cache_tokens, 1, sizes, Hardware(1, 1, 1, 1))


def parts(lengths, prompt=0):
    return [Part(index, prompt, dict(enumerate(each))) for index, each in enumerate(lengths)]


def spec(size=2, groups=2, **changes):
    base = {"algorithm": {"groupSize": size}, "training": {"promptsPerStep": groups}, "workers": TWO}
    return making.spec(**making.merged(base, changes))


@settings(max_examples=300)
@given(
    LENGTHS,
    st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(0, 2)),
    st.booleans(),
    st.floats(0, 1),
    st.randoms(),
)
def test_in_any_order_of_events_each_sample_passes_each_stage_once(lengths, replicas, is_fused, ratio, random):
    workers = {role: {"replicas": n} for role, n in zip(("trainer", "generation", "reward"), replicas, strict=True)}
    job, scored = spec(3, len(lengths), workers=workers, fusion={"interStage": is_fused}), []
    rates = costs(score=(2, 1), gradient=(2, 3), decode=(9, 1))
    flow = Flow(job, rates, dict.fromkeys(range(len(lengths)), 5), lambda g: scored.append(g) or [0, 2] * is_fused)
    roles = [plan.roles for plan in plan_workers(job.workers)]
    holder = {(group, m): worker for worker, groups in flow.placement.items() for group in groups for m in range(3)}
    everyone, running, leaving, done = set(holder), [], [], Counter()

    while events := [*holder, *running, *leaving]:
        event = random.choice(events)
        if event in leaving:
            leaving.remove(event)
            flow.release(event)
        elif event in running:
            running.remove(event)
            done.update((event.activity, part.group, member) for part in event.parts for member in part.lengths)
            flow.complete(event)
        else:
            del holder[event]
            flow.finish(*event, lengths[event[0]][event[1]])
        for source, destinations in flow.due_moves(ratio * is_fused):
            assert len(holder) < ratio * len(everyone)
            assert set(destinations) == {group for (group, _), worker in holder.items() if worker == source}
            holder |= {key: destinations[key[0]] for key in holder if key[0] in destinations}
            leaving.append(source)
        for task in flow.next_tasks(random.uniform(0, 100)):
            assert is_fused or not holder
            assert not any((part.group, member) in holder for part in task.parts for member in part.lengths)
            if task.activity is Activity.FUNCTIONS:
                assert Role.REWARD in roles[task.worker]
                assert {len(part.lengths) for part in task.parts} == {3}
            else:
                busy = [other.worker for other in running if other.activity.uses_device]
                assert task.worker not in [*holder.values(), *leaving, *busy]
            if task.activity is Activity.GRADIENT:
                assert Role.TRAINER in roles[task.worker]
                assert {part.group for part in task.parts} <= set(scored)
            running.append(task)

    assert flow.is_done
    assert sorted(scored) == list(range(len(lengths)))
    expected = [(activity, *key) for key in everyone for activity in (Activity.SCORE, Activity.FUNCTIONS)]
    assert done == Counter(expected + [(Activity.GRADIENT, *key) for key in everyone if is_fused and key[1] != 1])


@given(LENGTHS, st.integers(0, 30), st.integers(1, 5))
def test_shares_hold_every_sample_once_and_are_near_equal(lengths, prompt, workers):
    shares = share_out(parts(lengths, prompt), workers)
    given_out = sorted((part.group, *pair) for share in shares for part in share for pair in part.lengths.items())
    assert given_out == [(group, *pair) for group, each in enumerate(lengths) for pair in enumerate(each)]
    loads = [sum(part.work.units for part in share) for share in shares]
    assert max(loads) <= sum(loads) / workers + 2 * (max(map(max, lengths)) + prompt)


def test_a_group_is_split_only_to_save_more_than_its_prompt():
    def members(prompt):
        return [
            [(p.group, len(p.lengths)) for p in share] for share in share_out(parts([[10] * 4, [2] * 4], prompt), 2)
        ]

    assert members(prompt=1) == [[(0, 1), (1, 4)], [(0, 3)]]
    assert members(prompt=100) == [[(0, 4)], [(1, 4)]]


def test_the_level_leaves_out_a_worker_that_is_free_too_late():
    assert (level(10, [0, 0]), level(10, [0, 4]), level(10, [0, 4, 50])) == (5, 7, 7)


HELD = {0: {0: 1}, 1: {1: 3, 2: 2}, 2: {3: 4}, 3: {4: 2}}


@pytest.mark.parametrize(
    ("limits", "moves"),
    [
        (Limits(latency=99, memory=99), [Move(2, {3: 1}), Move(3, {4: 1}), Move(0, {0: 1})]),
        (Limits(latency=6, memory=99), [Move(3, {4: 2}), Move(0, {0: 1})]),
        (Limits(latency=99, memory=6), [Move(3, {4: 2}), Move(0, {0: 1})]),
        (Limits(latency=1, memory=99), [Move(0, {0: 3})]),
        (Limits(latency=99, memory=2), []),
    ],
)
def test_the_fewest_workers_within_the_limits_keep_the_most_samples(limits, moves):
    assert gather(HELD, limits) == moves


def test_the_mechanism_is_the_quicker_unless_it_is_given():
    tails = parts([[10, 10]], prompt=5)
    assert mechanism_for(tails, spec(), costs(cache=(0, 1), prefill=(0, 2))) == "kvCache"
    assert mechanism_for(tails, spec(), slow_link := costs(cache=(0, 3), prefill=(0, 2))) == "tokens"
    assert mechanism_for(tails, spec(fusion={"migration": {"mechanism": "kvCache"}}), slow_link) == "kvCache"


def test_a_fit_finds_the_rates_and_keeps_the_estimates_proportions_where_it_cannot():
    def fitted(works):
        spans = [Span("", Activity.SCORE, 0, Rate(0.5, 0.01, 1e-5).seconds(work), work) for work in works]
        return costs(score=(1, 0.1, 1e-4)).fitted(spans).rates[Activity.SCORE]

    varied = [Work(1, units, units * context) for units in (5, 50, 900) for context in (10, 2000)]
    assert fitted(varied) == pytest.approx((0.5, 0.01, 1e-5), rel=0.1)
    alike = fitted([Work(1, 100, 10_000)] * 9)
    assert alike == pytest.approx([1.6 / 12 * term for term in (1, 0.1, 1e-4)])


# A decode step takes 1 s for any batch. Scoring takes 0.1 s a token, and a gradient 0.3 s.
BY_HAND = costs(decode=(1, 1e-12), score=(0, 0.1), gradient=(0, 0.3))
TAIL = [parts([[10, 10], [10, 10], [10, 90], [10, 100]])]  # each worker gets a short group and a long one


@pytest.mark.parametrize(
    ("fusion", "ratio", "seconds", "migrated"),
    [
        # 250 tokens, of which the fuller worker gets 130.
        ({"interStage": False}, 0, 100 + 13 + 39, 0),
        # Worker 0 takes both long samples at 10 s. Worker 1 is done with the short groups by 90 s, and with the sample
        # of 90 by 90 + 9 + 30. Worker 0 scores the last sample, and takes its group's gradient.
        ({}, 0.3, 100 + 10 + 30, 1),
    ],
)
def test_the_simulator_against_a_step_worked_out_by_hand(fusion, ratio, seconds, migrated):
    prediction = simulate(spec(groups=4, fusion=fusion), BY_HAND, TAIL, ratio)
    assert (prediction.step_seconds, prediction.migrated_samples) == (pytest.approx(seconds), migrated)
    decoding = 100 + (10 if migrated else 90)
    assert prediction.idle_share == pytest.approx(1 - (decoding + 250 * 0.4) / (2 * seconds))


def test_a_simulated_worker_decodes_no_more_than_its_batch():
    job = spec(groups=3, workers={"trainer": {"replicas": 1}, "generation": {"maxBatchSize": 4}})
    assert simulate(job, costs(decode=(1, 1e-12)), [parts([[5, 5], [9, 9], [7, 7]])], 0).step_seconds == pytest.approx(
        12
    )


def test_the_ratio_is_never_unless_migration_pays():
    job = spec(groups=4, fusion={"migration": {"mechanism": "kvCache"}})
    assert quickest_ratio(job, BY_HAND, TAIL)[0] == 0.3
    assert quickest_ratio(job, BY_HAND, [parts([[50, 50]] * 4)])[0] == 0
    slow_link = replace(BY_HAND, rates=BY_HAND.rates | {Activity.CACHE: Rate(200, 0)})
    assert quickest_ratio(job, slow_link, TAIL)[0] == 0


@pytest.mark.parametrize(
    ("changes", "is_early"),
    [
        ({"algorithm": {"name": "grpo"}, "training": {"miniBatches": 2, "epochs": 2}}, True),
        ({"algorithm": {"name": "grpo", "dynamicSampling": {}}}, True),
        ({"algorithm": {"name": "grpo", "dynamicSampling": {}}, "training": {"miniBatches": 2}}, False),
        ({"algorithm": {"name": "rloo"}}, True),
        ({"algorithm": {"name": "rloo", "normalizeAdvantages": True}}, False),
        ({"algorithm": {"name": "reinforce", "normalizeAdvantages": False}}, False),
        ({"algorithm": {"name": "ppo"}}, False),
        ({"algorithm": {"name": "ppo", "normalizeAdvantages": False}}, True),
    ],
)
def test_gradients_are_early_only_where_no_other_group_matters(changes, is_early):
    assert making.spec(**changes).takes_early_gradients == is_early
