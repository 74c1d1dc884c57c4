"""The torch back end and the executor on several ranks, with sends that block."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import making
import on_ranks
import plain
import tiny
from on_ranks import assert_resumes_under_other_layouts, assert_update_is_plain, ppo, shuffled
from rlhfuse.errors import UserError

TWO_STAGES = {"replicas": 2, "pipelineParallel": 2}
LAYOUTS = {
    "2 stages": TWO_STAGES,
    "4 stages": {"replicas": 4, "pipelineParallel": 4},
    "2 replicas of 2 stages": {"replicas": 4, "pipelineParallel": 2},
    "4 stages beside 2 critics of 2": {"replicas": 4, "pipelineParallel": 4, "critic": {"pipelineParallel": 2}},
    "whole actors beside 2 stages": {"replicas": 2, "critic": {"pipelineParallel": 2}},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of unequal depths and widths. The actor's embeddings are tied."""
    critic = tiny.save_classifier(tmp_path_factory.mktemp("critic"), "gpt2", num_hidden_layers=4, hidden_size=24)
    return tiny.save(tmp_path_factory.mktemp("actor"), num_hidden_layers=5), critic


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "serial"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_update_equals_one_process(models, layout, is_fused):
    assert_update_is_plain(ppo(*models, layout, fusion={"intraStage": is_fused}))


def test_every_family_is_cut_into_stages(family_path, tmp_path):
    critic = tiny.save_classifier(tmp_path, plain.load(family_path).config.model_type)
    assert_update_is_plain(ppo(family_path, critic, TWO_STAGES))


@pytest.mark.parametrize("seed", range(2))
def test_any_valid_schedule_runs(models, seed):
    layout = LAYOUTS["4 stages beside 2 critics of 2"]
    assert_update_is_plain(ppo(*models, layout, budget=7), partial(shuffled, seed=seed))
    # Micro-batches that share no prompt may also overtake each other.
    assert_update_is_plain(ppo(*models, TWO_STAGES, budget=164), partial(shuffled, seed=seed, keeps_order=False))


@pytest.mark.parametrize(("replicas", "budget"), [(2, 12), (3, 40)])
def test_fully_sharded_ranks_equal_one_process(models, replicas, budget):
    assert_update_is_plain(ppo(*models, {"replicas": replicas, "fullySharded": True}, budget))


@pytest.mark.parametrize(
    "layout",
    [LAYOUTS["4 stages beside 2 critics of 2"], {"replicas": 2, "fullySharded": True}],
    ids=["stages", "FSDP2"],
)
def test_ranks_may_checkpoint_activations_or_not_as_each_needs(models, layout):
    assert_update_is_plain(ppo(*models, layout), work=on_ranks.update_with_no_room)


def test_a_checkpoint_resumes_under_any_layout(models, tmp_path):
    layouts = [TWO_STAGES, {"replicas": 3, "fullySharded": True}, LAYOUTS["2 replicas of 2 stages"], {"replicas": 2}]
    assert_resumes_under_other_layouts([ppo(*models, layout) for layout in layouts], tmp_path)


def test_a_split_backward_pass_puts_off_half_and_repeats_nothing(models):
    spec = ppo(*models, TWO_STAGES)
    groups = on_ranks.groups_for(spec)
    counts = on_ranks.on_ranks(spec, on_ranks.count_products, groups, on_ranks.programs_for(spec, groups))[1]
    one_pass = 2 * on_ranks.ROWS * 2 * 12 * 24**2  # through the two GPT-2 layers of the critic's first stage
    assert counts == {"forward": one_pass, "input gradient": one_pass, "weight gradient": one_pass}


def test_a_rank_holds_only_its_stage(models):
    held = on_ranks.on_ranks(ppo(*models, LAYOUTS["4 stages"]), on_ranks.held)
    whole = plain.load(models[0]).num_parameters()
    assert sum(each["actor"] for each in held) == whole + tiny.VOCABULARY * 32  # the embeddings, at both ends


@pytest.mark.parametrize("form", ["bfloat16 shards", "pickle", "bare names"])
def test_stages_load_from_any_form_of_files(form, tmp_path):
    path = tiny.save(tmp_path, "gpt2")
    weights = load_file(file := tmp_path / "model.safetensors")
    if form == "bfloat16 shards":
        model = plain.load(path).bfloat16()
        file.unlink()
        model.save_pretrained(path, max_shard_size=20_000)
    elif form == "pickle":
        torch.save(weights, tmp_path / "pytorch_model.bin")
        file.unlink()
    else:
        save_file({name.removeprefix("transformer."): t.clone() for name, t in weights.items()}, file, {"format": "pt"})
    assert_update_is_plain(ppo(path, path, TWO_STAGES).model_copy(update={"models": making.spec(path).models}))


def test_a_head_that_is_stored_apart_is_not_tied(models, tmp_path):
    path, file = tiny.save(tmp_path), tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)}, file, {"format": "pt"})
    assert_update_is_plain(ppo(path, models[1], TWO_STAGES))


def test_a_missing_weight_is_named(models, tmp_path):
    path = tiny.save(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: t.clone() for name, t in weights.items() if "up_proj" not in name}, tmp_path / "model.safetensors")
    with pytest.RaisesGroup(*[pytest.RaisesExc(UserError, match=r"lacks weights.*up_proj")] * 2):
        on_ranks.on_ranks(ppo(path, models[1], TWO_STAGES), on_ranks.held)
