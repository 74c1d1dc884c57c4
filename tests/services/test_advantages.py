"""From scores to rewards, advantages and updates."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import making
import plain
from rlhfuse_services.coordinator.advantages import assign_advantages, generalized_advantages
from rlhfuse_services.coordinator.rewards import assign_rewards
from rlhfuse_services.coordinator.updates import plan_updates
from rlhfuse_services.samples import Score, samples_of

RAW = {"normalizeAdvantages": False, "klCoefficient": 0}


def advantages(rewards_by_group, **algorithm):
    spec = making.spec(algorithm=algorithm)
    groups = [
        making.group([making.sample(scores=[r if isinstance(r, Score) else Score(r)]) for r in rewards], index)
        for index, rewards in enumerate(rewards_by_group)
    ]
    assign_rewards(groups, spec)
    assign_advantages(groups, spec.algorithm)
    return [[float(s.advantages[0]) if len(s.advantages) else None for s in group.samples] for group in groups]


def test_unnormalized_advantages_are_reward_less_the_mean():
    assert advantages([[5, -10, 35]], **RAW) == [[-5, -20, 25]]


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce"])
@pytest.mark.parametrize("normalize", [True, False])
def test_tied_groups_and_lone_samples_have_advantage_exactly_zero(name, normalize):
    found = advantages(
        [[0.9] * 8, [0.1] * 3, [4]], name=name, groupSize=8, klCoefficient=0, normalizeAdvantages=normalize
    )
    assert found == [[0] * 8, [0] * 3, [0]]


def test_groups_are_centred_apart():
    assert advantages([[5, 5, 5], [1, 3]], **RAW) == [[0, 0, 0], [-1, 1]]


@pytest.mark.parametrize("failed", [None, math.nan, math.inf, -math.inf, 1e300, Score(failure="raised")])
def test_a_failed_reward_is_left_out(failed):
    assert advantages([[1, failed, 3]], **RAW) == [[-1, None, 1]]


def test_rloo_and_reinforce_baselines():
    assert advantages([[1, 2, 6]], name="rloo", **RAW) == [[-3, -1.5, 4.5]]
    assert advantages([[1], [2], [6]], name="reinforce", **RAW) == [[-2], [-1], [3]]


@pytest.mark.parametrize(
    ("second", "expected"),
    [([4, 6], [3, 5]), ([None, None], [1, 2]), ([None, 6], [None, 5]), ([math.nan, math.nan], [None, None])],
)
def test_rewards_are_a_weighted_sum_of_those_that_apply(second, expected):
    rewards = [{"type": "model", "path": "a"}, {"type": "model", "path": "b", "weight": 0.5}]
    group = making.group(making.sample(scores=[Score(a), Score(b)]) for a, b in zip([1, 2], second, strict=True))
    assign_rewards([group], making.spec(rewards=rewards))
    assert [sample.reward for sample in group.samples] == expected


@pytest.mark.parametrize("algorithm", [{"name": "ppo", "groupSize": 2}, {"name": "reinforce"}])
def test_none_never_counts_as_zero_against_another_prompts_baseline(algorithm):
    group = making.group([making.sample(scores=[Score(1), Score()])])
    assign_rewards([group], making.spec(algorithm=algorithm, rewards=[{"type": "model", "path": "a"}] * 2))
    assert group.samples[0].reward is None


def test_the_overlong_penalty_grows_over_its_buffer():
    spec = making.spec(algorithm={"overlongPenalty": {"bufferTokens": 4, "factor": 2}}, sampling={"maxNewTokens": 10})
    group = making.group(making.sample([5] * length, scores=[Score(1)]) for length in (1, 6, 7, 10))
    assign_rewards([group], spec)
    assert [sample.reward for sample in group.samples] == [1, 1, 0.5, -1]


def test_ppo_returns_reach_every_real_token():
    samples = [making.sample([5] * length, reward=1.0, values=(0,) * length) for length in (2, 4)]
    algorithm = making.spec(algorithm={"name": "ppo", "gaeLambda": 1} | RAW).algorithm
    assign_advantages([making.group(samples)], algorithm)
    assert [sample.returns.tolist() for sample in samples] == [[1, 1], [1, 1, 1, 1]]


@given(st.sampled_from([1, 2, 255, 256, 257, 700]), st.sampled_from([0, 0.5, 0.99, 1]), st.sampled_from([0, 0.9, 1]))
def test_gae_equals_the_recurrence(length, gamma, gae_lambda):
    rewards, values = np.random.default_rng(length).normal(size=(2, length))
    expected = plain.gae(rewards.tolist(), values.tolist(), gamma, gae_lambda)
    np.testing.assert_allclose(generalized_advantages(rewards, values, gamma, gae_lambda), expected, atol=1e-9)


@pytest.mark.parametrize(("aggregation", "expected"), [("token", 10), ("sequence", 2), ("constant", 40)])
def test_masked_samples_are_in_no_denominator(aggregation, expected):
    algorithm = {"groupSize": 4, "maskTruncated": True, "lossAggregation": aggregation}
    kept = [making.sample([5], reward=1.0), making.sample([5] * 9, reward=0.0)]
    group = making.group([*kept, making.sample(reward=None), making.sample(reward=1.0, stopped=False)])
    (update,) = plan_updates([group], making.spec(algorithm=algorithm, sampling={"maxNewTokens": 20}), step=1)
    assert (list(samples_of(update.groups)), update.denominator) == (kept, expected)
