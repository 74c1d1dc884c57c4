"""The megatron back end on the real Megatron-Core, held to the same contract as the torch one."""

from functools import partial

import pytest

import on_ranks
import plain
import tiny
from on_ranks import assert_resumes_under_other_layouts, assert_update_is_plain, shuffled
from rlhfuse.planning.splits import MEGATRON_FAMILIES
from running import Job, assert_same_run

TENSOR = {"replicas": 2, "tensorParallel": 2}
TENSOR_AND_STAGES = {"replicas": 4, "tensorParallel": 2, "pipelineParallel": 2}
LAYOUTS = {
    "one rank": {},
    "2 stages": {"replicas": 2, "pipelineParallel": 2},
    "4 stages beside 2 critics of 2": {"replicas": 4, "pipelineParallel": 4, "critic": {"pipelineParallel": 2}},
    "2 stages of tensor 2": TENSOR_AND_STAGES,
    "merged stages": TENSOR_AND_STAGES | {"critic": {"pipelineParallel": 4, "tensorParallel": 1}},
    "whole critics side by side": TENSOR_AND_STAGES | {"critic": {"pipelineParallel": 1, "tensorParallel": 1}},
    "2 replicas of tensor 2": TENSOR | {"replicas": 4},
}


def ppo(actor, critic, layout, **changes):
    return on_ranks.ppo(actor, critic, layout | {"backend": "megatron"}, **changes)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of unequal depths and widths. The actor's embeddings are tied, and their number is odd."""
    critic = tiny.save_classifier(tmp_path_factory.mktemp("critic"), "qwen3", num_hidden_layers=4, hidden_size=24)
    return tiny.save(tmp_path_factory.mktemp("actor"), num_hidden_layers=5), critic


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "serial"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_update_equals_one_process(models, layout, is_fused):
    assert_update_is_plain(ppo(*models, layout, fusion={"intraStage": is_fused}))


@pytest.mark.parametrize("family", MEGATRON_FAMILIES)
def test_every_family_is_sliced(family, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 48, "rope_theta": 100.0}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    actor = tiny.save(tmp_path / "actor", family, rope_parameters=yarn, **heads)
    assert_update_is_plain(ppo(actor, tiny.save_classifier(tmp_path / "critic", family), TENSOR))


def test_any_valid_schedule_runs(models):
    assert_update_is_plain(ppo(*models, LAYOUTS["merged stages"], budget=7), partial(shuffled, seed=3))


def test_a_split_backward_pass_puts_off_half_and_repeats_nothing(models):
    spec = ppo(*models, LAYOUTS["2 stages"])
    groups = on_ranks.groups_for(spec)
    counts = on_ranks.on_ranks(spec, on_ranks.count_products, groups, on_ranks.programs_for(spec, groups))[1]
    one_pass = 2 * on_ranks.ROWS * 2 * 24 * (2 * 64 + 2 * 32 + 3 * 48)  # the two layers of the critic's first stage
    assert counts == {"forward": one_pass, "input gradient": one_pass, "weight gradient": one_pass}


def test_the_distributed_optimizer_holds_each_moment_once(models):
    held = on_ranks.on_ranks(ppo(*models, {"replicas": 2}), on_ranks.moments)
    assert sum(held) == plain.load(models[0]).num_parameters()
    assert min(held) > 0.4 * sum(held)


def test_checkpoints_pass_between_layouts_and_back_ends(models, tmp_path):
    stages = {"replicas": 4, "pipelineParallel": 2}
    specs = [ppo(*models, stages), on_ranks.ppo(*models, stages), ppo(*models, LAYOUTS["2 replicas of tensor 2"])]
    assert_resumes_under_other_layouts([*specs, ppo(*models, {"replicas": 3})], tmp_path)


@pytest.mark.parametrize("layout", ["merged stages", "2 replicas of tensor 2"])
def test_a_job_equals_one_torch_worker_with_no_stand_in(models, layout, tmp_path):
    common = {
        "algorithm": {"name": "ppo"},
        "models": {"critic": {"path": models[1]}},
        "sampling": {"topK": 20},
        "training": {"miniBatches": 2, "promptsPerStep": 6},
    }
    alone = Job(tmp_path / "alone", models[0], **common).run()
    split = Job(tmp_path / "split", models[0], **common, workers={"trainer": LAYOUTS[layout]}).run()
    assert_same_run(alone, split)
    assert "Warning" not in split.printed
