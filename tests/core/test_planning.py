from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhfuse.data.order import row_order
from rlhfuse.planning.batching import balance, cut_by_budget, mini_batches
from rlhfuse.planning.learning_rate import share_of_peak
from rlhfuse.planning.topology import plan_workers
from rlhfuse.spec.training import Training
from rlhfuse.spec.workers import Workers

SIZES = st.lists(st.integers(0, 50), max_size=30)


@given(SIZES, st.integers(1, 60))
def test_batches_hold_everything_once_within_the_budget(sizes, budget):
    batches = cut_by_budget(sizes, int, budget)
    assert sorted(size for batch in batches for size in batch) == sorted(sizes)
    assert all(sum(batch) <= budget or sum(map(bool, batch)) == 1 for batch in batches)


@given(SIZES, st.integers(1, 6))
def test_shares_differ_by_one_item_at_most(sizes, parts):
    loads = [sum(share) for share in balance(sizes, int, parts)]
    assert (len(loads), sum(loads)) == (parts, sum(sizes))
    assert max(loads) - min(loads) <= max(sizes, default=0)


def test_mini_batches_keep_groups_whole_and_follow_their_key():
    def cut(seed=0, step=1, epoch=0):
        return mini_batches(12, 2, count=3, seed=seed, step=step, epoch=epoch)

    assert sorted(number for batch in cut() for number in batch) == list(range(24))
    assert [len({number // 2 for number in batch}) for batch in cut()] == [4, 4, 4]
    assert cut() == cut()
    assert cut() not in (cut(seed=1), cut(step=2), cut(epoch=1))


@given(st.integers(1, 9), st.booleans(), st.integers(0, 30))
def test_each_pass_meets_every_row_and_can_be_entered_anywhere(rows, shuffle, start):
    order = list(islice(row_order(rows, shuffle=shuffle, seed=3), 40 * rows))
    assert all(sorted(order[at : at + rows]) == list(range(rows)) for at in range(0, len(order), rows))
    assert list(islice(row_order(rows, shuffle=shuffle, seed=3, start=start), 9)) == order[start : start + 9]
    assert (order == list(range(rows)) * 40) == (rows == 1 or not shuffle)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_learning_rate_schedules(schedule, expected):
    training = Training(steps=6, warmupSteps=2, schedule=schedule)
    assert [share_of_peak(training, step) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-6)


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ({}, {"trainer-0": {"generation", "reward", "trainer"}}),
        (
            {"generation": {"replicas": 2}},
            {"trainer-0": {"reward", "trainer"}, "generation-0": {"generation"}, "generation-1": {"generation"}},
        ),
    ],
)
def test_roles_without_replicas_run_in_the_trainers(workers, expected):
    assert {plan.name: plan.roles for plan in plan_workers(Workers(**workers))} == expected
