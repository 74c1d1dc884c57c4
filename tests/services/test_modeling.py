"""The packed forward and backward passes, against stock transformers, for every family."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import plain
import tiny
from rlhfuse.errors import UserError
from rlhfuse.planning.micro_batches import cut
from rlhfuse.spec.training import Sampling
from rlhfuse_services.modeling import linear, packed_attention
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.distribution import shape_logits
from rlhfuse_services.modeling.loading import freeze, load_critic, load_policy, load_tokenizer
from rlhfuse_services.modeling.passes import Passes, evaluate
from rlhfuse_services.modeling.text import encode_prompt
from uneven import add_gradients, uneven_groups


@pytest.mark.parametrize("budget", [1, 16, 1000])
def test_logprobs_and_gradients_equal_transformers(family_path, device, budget, monkeypatch):
    monkeypatch.setattr(packed_attention, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(linear, "_TILE_ELEMENTS", 700)
    policy, oracle = load_policy(family_path, "", device, Sampling(temperature=0.8)), plain.load(family_path)
    groups = uneven_groups()
    found = evaluate(policy, groups, budget)
    add_gradients(policy, groups, budget, lambda logprobs: logprobs.square().sum())
    for group in groups:
        for sample in group.samples:
            expected = plain.logprobs(oracle, group.prompt_ids, sample.completion_ids, temperature=0.8)
            expected.square().sum().backward()
            np.testing.assert_allclose(found[sample], expected.detach(), atol=2e-5)
    for name, parameter in oracle.named_parameters():
        tolerance = 1e-4 * float(parameter.grad.abs().max()) + 1e-4
        torch.testing.assert_close(policy.module.get_parameter(name).grad.cpu(), parameter.grad, atol=tolerance, rtol=0)


@pytest.mark.parametrize("budget", [1, 1000])
def test_a_prompt_is_computed_once_however_its_group_is_cut(actor_path, device, budget):
    policy, rows = load_policy(actor_path, "", device, Sampling()), {"forward": 0, "backward": 0}
    layer = policy.module.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, out: rows.update(forward=rows["forward"] + out.shape[1]))
    layer.register_full_backward_hook(lambda _, __, out: rows.update(backward=rows["backward"] + out[0].shape[1]))
    add_gradients(policy, groups := uneven_groups(), budget, torch.sum)
    needed = sum(len(group.prompt_ids) - 1 + sum(sample.length for sample in group.samples) for group in groups)
    assert rows == {"forward": needed, "backward": needed}


def test_a_prompt_does_not_go_backward_before_all_its_samples(actor_path, device):
    groups = uneven_groups()[1:2]
    passes = Passes(load_policy(actor_path, "", device, Sampling()), groups, cut([groups[0].part], 14))
    _, last = passes.forward(0), passes.forward(1)
    with pytest.raises(ValueError, match="must go backward in their order"):
        passes.backward(1, last)


def test_bfloat16_compute_keeps_float32_weights_and_a_matching_reference(family_path, device):
    low = Device(device.place, torch.bfloat16)
    actor, reference = (load_policy(family_path, "", low, Sampling()) for _ in range(2))
    groups = uneven_groups()
    exact = evaluate(load_policy(family_path, "", device, Sampling()), groups, 16)
    rounded, frozen = evaluate(actor, groups, 16), evaluate(freeze(reference), groups, 16)
    for sample, logprobs in exact.items():
        np.testing.assert_allclose(rounded[sample], logprobs, atol=0.15)
        np.testing.assert_array_equal(frozen[sample], rounded[sample])
    add_gradients(actor, groups, 16, torch.sum)
    assert {(tensor.dtype, tensor.grad.dtype) for tensor in actor.module.parameters()} == {(torch.float32,) * 2}


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_reference_is_narrowed_only_where_nothing_is_lost(family, stored, device, tmp_path):
    path, groups = tiny.save(tmp_path, family, dtype=stored), uneven_groups()
    actor, reference = load_policy(path, "", device, Sampling()), freeze(load_policy(path, "", device, Sampling()))
    assert {tensor.dtype for tensor in reference.module.parameters()} == {torch.float32, stored}
    np.testing.assert_equal(evaluate(reference, groups, 16), evaluate(actor, groups, 16))


def test_a_new_value_head_follows_the_seed(family_path, device):
    groups = uneven_groups()
    first, again, other = (evaluate(load_critic(family_path, "", device, seed), groups, 16) for seed in (0, 0, 1))
    sample = groups[1].samples[0]
    assert first[sample].tolist() == again[sample].tolist() != other[sample].tolist()


def test_logprobs_include_the_temperature():
    logits = shape_logits(torch.tensor([[2.0, 0.0]]), Sampling(temperature=0.5))
    assert float(logits.log_softmax(1)[0, 0]) == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("sampled", [None, torch.tensor([0])])
@pytest.mark.parametrize("cut", [{"topK": 2}, {"topP": 0.7}])
def test_sampler_and_trainer_cut_alike(cut, sampled):
    logits = shape_logits(torch.tensor([[0.5, 0.3, 0.2]]).log(), Sampling(**cut), sampled)
    assert logits.softmax(1)[0].tolist() == pytest.approx([0.625, 0.375, 0])


def test_a_wide_nucleus_equals_transformers():
    logits = torch.randn(6, 9000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.1, 1, 2, 3, 5, 9]]).T
    kept = shape_logits(logits, Sampling(topP=0.9)).isfinite()
    assert (kept != plain.TopPLogitsWarper(0.9)(None, logits).isfinite()).sum(1).max() <= 1
    assert kept.sum(1).max() > 4096


@pytest.mark.parametrize(
    ("template", "prompt", "expected"),
    [
        ("<s> $A", "hi", "<s>hi"),
        ("<s> $A", "<s>hi", "<s>hi"),
        ("<s> $A </s>", "hi", "<s>hi"),
        ("$A", "hi", "hi"),
        ("<s> $A", [{"role": "user", "content": "hi"}], "<s>u:hi</s>a:"),
        ("<s> $A", [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "so"}], "<s>u:hi</s>a:so"),
    ],
)
def test_prompts_have_one_bos_and_an_open_end(template, prompt, expected):
    words = tiny.tokenizer(template=template)
    assert words.decode(encode_prompt(words, prompt)) == expected


def test_damaged_model_folders_are_refused(tmp_path, device):
    path, file = tiny.save(tmp_path), tmp_path / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(UserError, match=r"lacks weights, which would be random: model\.norm\.weight"):
        load_policy(path, "field", device, Sampling())
    file.write_bytes(b"cut short")
    with pytest.raises(UserError, match="field: cannot load"):
        load_policy(path, "field", device, Sampling())
    for name in tmp_path.glob("tokenizer*"):
        name.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(path, "field")
