"""What only a GPU does: graphs, bursts, fused attention, checkpointing, and budgets that follow free memory."""

import gc
import weakref

import numpy as np
import pytest
import torch

import making
import plain
import pretend_gpu
import tiny
from decoding import PROMPTS, assert_drawn_from, drain, start
from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity
from rlhfuse.spec.training import Sampling
from rlhfuse_services.generation import decode_inputs, decoder
from rlhfuse_services.modeling import activations, distribution, flash_attention, linear, transformers_stage
from rlhfuse_services.modeling.cuda_graphs import CudaGraphs
from rlhfuse_services.modeling.device import PLAIN_CUDA_VARIABLE, Device
from rlhfuse_services.modeling.distribution import shape_logits
from rlhfuse_services.modeling.loading import freeze, load_policy
from rlhfuse_services.modeling.packed_attention import PackedAttention
from rlhfuse_services.modeling.passes import Passes, evaluate
from rlhfuse_services.trainer.ranks import Ranks
from rlhfuse_services.trainer.trainer import Trainer
from rlhfuse_services.weights.versioned import Versioned
from uneven import add_gradients, uneven_groups

GIB = 1 << 30


def spy(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or function(*args, **options))
    return calls


def tokens_of(samples):
    return {key: sample.completion_ids.tolist() for key, sample in samples.items()}


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(decode_inputs, "_FEWEST_SLOTS", 2)
    monkeypatch.setattr(decode_inputs, "_FEWEST_TOKENS", 4)
    monkeypatch.setattr(decoder, "BURST_TOKENS", 3)


@pytest.mark.parametrize("most_samples", [7, 256])
def test_graphs_and_bursts_draw_what_single_steps_draw(family_path, gpu, small_buckets, most_samples, monkeypatch):
    recorded, replayed = spy(monkeypatch, CudaGraphs, "_record"), spy(monkeypatch, CudaGraphs, "run")
    samples = drain(start(family_path, gpu, most_samples)[0])
    assert 1 < len(recorded) == len({call[1] for call in replayed}) <= len(replayed) / 3
    assert_drawn_from(samples, plain.load(family_path))

    monkeypatch.setenv(PLAIN_CUDA_VARIABLE, "1")
    monkeypatch.setattr(decoder, "BURST_TOKENS", 1)
    replayed.clear()
    assert tokens_of(drain(start(family_path, gpu, most_samples)[0])) == tokens_of(samples)
    assert not replayed


@pytest.mark.parametrize("sampling", [{}, {"topP": 0.8}, {"topK": 5, "topP": 0.8}])
def test_the_host_waits_only_at_the_end_of_a_burst(actor_path, gpu, sampling, monkeypatch):
    monkeypatch.setattr(distribution, "_NUCLEUS_GUESS", 2)
    engine, _ = start(actor_path, gpu, **sampling)
    with pretend_gpu.HostWaits() as waits:
        engine.advance()
    assert waits.calls == ["tolist"] * 2
    decoded = [span.work for span in gpu.timeline.take() if span.activity is Activity.DECODE]
    assert [work[:2] for work in decoded] == [(decoder.BURST_TOKENS, decoder.BURST_TOKENS * 15)]


def test_a_burst_ends_with_the_context_window(gpu, tmp_path):
    path = tiny.save(tmp_path, "gpt2")  # it has no embedding for a later position
    samples = drain(start(path, gpu, prompts=[[5] * (tiny.WINDOW - 3)], maxNewTokens=3)[0])
    assert max(sample.length for sample in samples.values()) == 3


def test_graphs_do_not_outlive_a_cache_that_grows(actor_path, gpu, monkeypatch):
    monkeypatch.setattr(decoder, "BURST_TOKENS", 2)
    monkeypatch.setattr(decode_inputs.DecodeShape, "bucketed", lambda shape, *_: shape._replace(own_tokens=20))
    engine, source = start(actor_path, gpu, prompts=PROMPTS[:2])[0], start(actor_path, gpu, prompts=[])[0]
    source.submit([making.group([], 2, PROMPTS[2])], step=1, weight_version=0)
    samples = {(group.index, sample.member): sample for group, sample in engine.advance()}
    graphs = [weakref.ref(each.graph) for each in engine._decoder._graphs._recordings.values()]
    engine.adopt(source.lift())
    assert [graph() for graph in graphs] == [None]
    assert_drawn_from(samples | drain(engine), plain.load(actor_path))


def test_a_sorted_nucleus_is_the_one_that_the_trainer_finds():
    logits = torch.randn(6, 9000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.1, 1, 2, 3, 5, 9]]).T
    one, other = (shape_logits(logits, Sampling(topP=0.9), sorts_all=each).isfinite() for each in (True, False))
    assert (one != other).sum(1).max() <= 1


def gradients(path, device, budget):
    policy = load_policy(path, "", device, Sampling())
    add_gradients(policy, uneven_groups(), budget, torch.sum)
    return {name: parameter.grad for name, parameter in policy.module.named_parameters()}


@pytest.mark.parametrize("budget", [1, 16, 1000])
def test_fused_attention_equals_masked_attention(family_path, gpu, budget, monkeypatch):
    low, attend, calls = Device(gpu.place, torch.bfloat16), PackedAttention.attend, []

    def both_ways(self, queries, keys_values, layer):
        fused = attend(self, queries, keys_values, layer)
        with monkeypatch.context() as patch:
            patch.setattr(flash_attention, "accepts", lambda *_: False)
            torch.testing.assert_close(fused, attend(self, queries, keys_values, layer), atol=0.04, rtol=0.02)
        calls.append(layer)
        return fused

    fused_calls = spy(monkeypatch, flash_attention, "attend")
    monkeypatch.setattr(PackedAttention, "attend", both_ways)
    found = gradients(family_path, low, budget)
    assert len(fused_calls) == sum(not layer.softcap for layer in calls)

    monkeypatch.setattr(PackedAttention, "attend", attend)
    exact = gradients(family_path, gpu, budget)
    whole = torch.cat([gradient.flatten() for gradient in exact.values()]).norm()
    for name, gradient in exact.items():
        assert (found[name] - gradient).norm() < 0.1 * gradient.norm() + 1e-3 * whole, name


def test_a_head_width_that_the_kernel_refuses_takes_the_masked_path(gpu, tmp_path):
    path, groups = tiny.save(tmp_path, head_dim=12), uneven_groups()
    low, exact = (
        evaluate(load_policy(path, "", Device(gpu.place, dtype), Sampling()), groups, 16)
        for dtype in (torch.bfloat16, torch.float32)
    )
    np.testing.assert_allclose(*(np.concatenate(list(each.values())) for each in (low, exact)), atol=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("budget", [1, 1000])
def test_checkpointing_changes_no_gradient(family_path, gpu, dtype, budget, monkeypatch):
    device, layers = Device(gpu.place, dtype), spy(monkeypatch, transformers_stage, "checkpointed")
    expected = gradients(family_path, device, budget)
    assert not layers
    monkeypatch.setattr(Device, "free_bytes", lambda _: 0)
    found = gradients(family_path, device, budget)
    assert layers
    # A GPU adds up attention's gradients in no fixed order.
    tolerance = 1e-2 if gpu.place.type == "cuda" and dtype is torch.bfloat16 else 1e-5
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert max((found[name] - gradient).norm() for name, gradient in expected.items()) < tolerance * whole


@pytest.mark.parametrize(("free", "keeps_activations"), [(64 * GIB, True), (0, False)])
def test_a_checkpointed_layer_frees_its_activations(actor_path, gpu, free, keeps_activations, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: free)
    policy, storages, forward, kept = load_policy(actor_path, "", gpu, Sampling()), [], Passes.forward, []
    gate = policy.module.model.layers[0].mlp.gate_proj
    gate.register_forward_hook(lambda _, __, output: storages.append(weakref.ref(output.untyped_storage())))
    monkeypatch.setattr(Passes, "forward", lambda *args: (forward(*args), kept.append(storages[-1]() is not None))[0])
    attentions = spy(monkeypatch, PackedAttention, "attend")
    add_gradients(policy, uneven_groups(), 16, torch.sum)
    assert set(kept) == {keeps_activations}

    packs = [weakref.ref(call[0]) for call in attentions]  # they hold the prompts' keys and values
    attentions.clear()
    gc.collect()
    assert not any(pack() for pack in packs)


def test_budgets_follow_free_memory(actor_path, gpu, monkeypatch):
    stage = load_policy(actor_path, "", gpu, Sampling()).stage
    monkeypatch.setattr(activations, "saved_bytes_per_token", lambda *_: 1 << 20)

    def with_free(gib, requested=None):
        monkeypatch.setattr(Device, "free_bytes", lambda _: gib * GIB)
        budget = activations.training_budget(stage, requested)
        return budget, activations.would_not_fit(stage, budget)

    assert [with_free(gib) for gib in (3, 14, 80)] == [(1024, True), (4096, False), (16_384, False)]
    assert with_free(14, requested=10_000) == (10_000, True)


def new_trainer(path, device):
    spec = making.spec(path, algorithm={"klCoefficient": 0})
    actor = Versioned("actor", load_policy(path, "", device, spec.sampling))
    return Trainer(spec, Ranks(device), {"actor": actor}), actor.model


def test_free_memory_is_measured_with_the_gradients_in_place(actor_path, gpu, monkeypatch):
    (trainer, policy), lacking = new_trainer(actor_path, gpu), []
    parameters = list(policy.module.parameters())
    monkeypatch.setattr(Device, "free_bytes", lambda _: lacking.append(sum(p.grad is None for p in parameters)) or GIB)
    trainer.accumulate([making.group([making.sample(advantages=(1, 1))])])
    assert set(lacking) == {0}


def test_running_out_of_memory_names_the_setting_for_that_work(actor_path, device, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("tried to allocate 2 GiB")

    (trainer, policy), group = new_trainer(actor_path, device), making.group([making.sample(advantages=(1, 1))])
    prefilling, decoding = (start(actor_path, device, prompts=prompts)[0] for prompts in (PROMPTS, PROMPTS[:1]))
    monkeypatch.setattr(linear.LinearKernel, "__call__", run_out)
    for work, message in [
        (prefilling.advance, "while reading prompts; lower spec.training.microBatchTokens"),
        (decoding.advance, "while decoding; lower spec.workers.generation.maxBatchSize"),
        (lambda: evaluate(policy, [group], 16), "while scoring; lower spec.training.microBatchTokens"),
        (lambda: trainer.accumulate([group]), "while training; lower spec.training.microBatchTokens"),
        (run_out, "fullySharded or pipelineParallel"),
    ]:
        with pytest.raises(JobError, match=f"{message}.*2 GiB"):
            device.run(work)


def test_a_frozen_model_that_comes_and_goes_scores_the_same(family_path, device):
    reference, groups = freeze(load_policy(family_path, "", device, Sampling())), uneven_groups()
    expected = evaluate(reference, groups, 16)
    device.frozen.add(reference.module)
    for _ in range(2):
        device.frozen.bring()
        np.testing.assert_equal(evaluate(reference, groups, 16), expected)
        device.frozen.send_home()


def test_a_frozen_layer_waits_for_its_own_weights_only(family_path, monkeypatch):
    device = Device(torch.device("cpu"))
    reference, groups = freeze(load_policy(family_path, "", device, Sampling())), uneven_groups()
    expected, on_their_way = evaluate(reference, groups, 1000), []
    device.frozen.add(reference.module)
    first, last = transformers_stage.decoder_layers(reference.module)
    first.register_forward_hook(lambda *_: on_their_way.append(len(copies.pending)))
    with pretend_gpu.LateCopies(monkeypatch) as copies:
        device.frozen.bring()
        np.testing.assert_equal(evaluate(reference, groups, 1000), expected)
        assert on_their_way == [len(list(last.parameters()))]
        device.frozen.send_home()
        device.frozen.bring()
        device.frozen.send_home()
        assert not copies.pending
