import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import making
import plain
import tiny
from rlhfuse.errors import JobError
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.loading import load_policy
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.trainer import export
from rlhfuse_services.trainer.losses import Targets
from rlhfuse_services.trainer.objective import Objective
from rlhfuse_services.trainer.ranks import Ranks
from rlhfuse_services.trainer.trainer import Trainer
from rlhfuse_services.weights import versioned
from rlhfuse_services.weights.chunks import from_chunk, to_chunks


def start(path, device, **training):
    spec = making.spec(
        path, algorithm={"klCoefficient": 0}, training={"optimizer": "sgd", "learningRate": 0.1} | training
    )
    actor = versioned.Versioned("actor", load_policy(path, "", device, spec.sampling))
    return Trainer(spec, Ranks(device), {"actor": actor}), actor


def weights(actor):
    return {name: tensor.cpu().clone() for name, tensor in actor.model.module.state_dict().items()}


@pytest.mark.parametrize("budget", [1, 100])
def test_the_loss_is_a_mean_over_tokens_and_a_zero_gradient_costs_no_pass(actor_path, device, budget):
    backend, actor = start(actor_path, device, microBatchTokens=budget, maxGradNorm=None)
    rows = []
    actor.model.module.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    group = making.group([making.sample([9], advantages=(-1,)), making.sample([5] * 9, 1, advantages=(0,) * 9)])
    totals = backend.accumulate([group])
    backend.apply(denominator=10, learning_rate_share=1)

    oracle = plain.load(actor_path)
    (plain.logprobs(oracle, group.prompt_ids, [9]).sum() / 10).backward()
    torch.optim.SGD(oracle.parameters(), lr=0.1).step()
    assert (totals.policy_loss / 10, rows) == (0.1, [1])
    torch.testing.assert_close(weights(actor), oracle.state_dict(), atol=1e-6, rtol=0)


def test_chunks_of_logits_give_the_same_update(actor_path, device, monkeypatch):
    def trained():
        backend, actor = start(actor_path, device)
        backend.accumulate([making.group([making.sample(range(5, 12), advantages=tuple(range(-3, 4)))])])
        backend.apply(denominator=7, learning_rate_share=1)
        return weights(actor)

    whole = trained()
    monkeypatch.setattr(TokenModel, "chunks", lambda _, rows: [slice(at, at + 2) for at in range(0, rows, 2)])
    torch.testing.assert_close(trained(), whole, atol=1e-6, rtol=0)


def test_the_gap_to_the_sampler_is_measured(actor_path, device):
    exact = plain.logprobs(plain.load(actor_path), (0, 4, 5), [5, 6]).detach()
    sample = making.sample(logprobs=tuple((exact + torch.tensor([0, 0.25])).tolist()), advantages=(1, 1))
    assert start(actor_path, device)[0].accumulate([making.group([sample])]).logprob_gap == pytest.approx(
        0.25, abs=1e-4
    )


def test_the_mean_gap_counts_the_first_update_only(actor_path, device):
    exact = plain.logprobs(plain.load(actor_path), (0, 4, 5), [5, 6]).detach()
    groups = [
        making.group([making.sample(logprobs=tuple((exact + torch.tensor([-0.5, 0.25])).tolist()), advantages=(1, 1))])
    ]
    trainer, _ = start(actor_path, device)
    first, _, later = trainer.accumulate(groups), trainer.apply(2, 1), trainer.accumulate(groups)
    assert (first.summed_logprob_gap, first.compared_tokens) == (pytest.approx(0.75, abs=1e-4), 2)
    assert (later.summed_logprob_gap, later.compared_tokens) == (0, 0)


def test_a_gradient_that_is_not_finite_changes_nothing(actor_path, device):
    backend, actor = start(actor_path, device, optimizer="adamw")
    before = weights(actor)
    backend.accumulate([making.group([making.sample(advantages=(torch.nan, 1))])])
    assert not backend.apply(denominator=2, learning_rate_share=1)["actor"] < torch.inf
    assert backend.apply(denominator=2, learning_rate_share=1) == {"actor": 0}
    torch.testing.assert_close(weights(actor), before, atol=0, rtol=0)


def test_stale_samples_are_refused(actor_path, device):
    backend, _ = start(actor_path, device)
    backend.publish(2)
    with pytest.raises(JobError, match="weight version 1 reached a trainer at version 2"):
        backend.accumulate([making.group([making.sample(weight_version=1)])])


def test_a_damaged_checkpoint_is_named(actor_path, device, tmp_path):
    backend, _ = start(actor_path, device)
    backend.save_checkpoint(tmp_path)
    next(tmp_path.glob("*.distcp")).write_bytes(b"cut short")
    with pytest.raises(JobError, match="cannot load the checkpoint"):
        backend.load_checkpoint(tmp_path)


def exported(path, device, folder):
    start(path, device)[0].save_checkpoint(folder / "checkpoint")
    export.Exporter(making.spec(path), tiny.tokenizer()).export(folder / "checkpoint", folder / "out")
    return folder / "out"


def test_an_export_is_what_transformers_would_save(family_path, device, tmp_path):
    out, original = exported(family_path, device, tmp_path), Path(family_path)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (out, original)), atol=0, rtol=0)
    assert json.loads((out / "config.json").read_text()) == json.loads((original / "config.json").read_text())


def test_a_large_export_is_written_a_file_at_a_time(actor_path, device, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", 20_000)
    out = exported(actor_path, device, tmp_path)
    assert len(list(out.glob("*.safetensors"))) > 2
    torch.testing.assert_close(plain.load(out).state_dict(), plain.load(actor_path).state_dict(), atol=0, rtol=0)


def test_sampling_defaults_in_the_models_config_are_exported(device, tmp_path):
    config = Path(path := tiny.save(tmp_path / "actor"), "config.json")
    config.with_name("generation_config.json").unlink()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_sample": True, "temperature": 0.6}))
    assert plain.load(exported(path, device, tmp_path)).generation_config.temperature == 0.6


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])
def test_a_token_counts_by_its_truncated_ratio_to_the_sampler(is_first):
    def gradient(weighs_importance):
        logprobs = torch.tensor([0.1, 0.2, 0.8]).log().requires_grad_()
        sample = making.sample([5, 6, 7], logprobs=(math.log(0.2),) * 3, advantages=(-1, -1, -1))
        spec = making.spec(algorithm={"klCoefficient": 0, "clipRange": 0.9})
        objective = Objective(spec, is_first, weighs_importance)
        objective.policy_loss(logprobs, Targets.of([sample], Device(torch.device("cpu")))).backward()
        return logprobs.grad.tolist()

    assert gradient(True) == pytest.approx([0.5, 1, 2])
    assert gradient(False) == pytest.approx([1, 1, 1] if is_first else [0.5, 1, 4])


@pytest.mark.parametrize(
    ("engine", "dtype", "wanted", "weight"),
    [
        ("torch", torch.float32, None, 1),
        ("torch", torch.float32, True, 2),
        ("torch", torch.bfloat16, None, 2),
        ("vllm", torch.float32, None, 2),
        ("vllm", torch.bfloat16, False, 1),
    ],
)
def test_importance_is_weighed_where_numerics_differ(actor_path, engine, dtype, wanted, weight):
    algorithm = {"klCoefficient": 0, "importanceSampling": wanted}
    spec = making.spec(actor_path, algorithm=algorithm, workers={"generation": {"engine": engine}})
    trainer = Trainer(spec, Ranks(Device(torch.device("cpu"), dtype)), {})
    unlikely = making.sample([5], logprobs=(-50,), advantages=(-1,))
    assert trainer.accumulate([making.group([unlikely])]).policy_loss == pytest.approx(weight)


def test_export_survives_a_generation_config_that_transformers_would_not_save(device, tmp_path):
    path = tiny.save(tmp_path / "actor")
    (tmp_path / "actor" / "generation_config.json").write_text(
        '{"do_sample": false, "temperature": 0.6, "eos_token_id": [1, 2]}'
    )
    exported(path, device, tmp_path)
    assert plain.load(tmp_path / "out").generation_config.eos_token_id == [1, 2]


def test_weights_arrive_whole_or_not_at_all(actor_path, device, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhfuse_services.weights.chunks.CHUNK_ELEMENTS", 100)
    source, target = start(tiny.save(tmp_path, seed=1), device)[1], start(actor_path, device)[1]
    source.publish(1)
    chunks = list(map(from_chunk, to_chunks(source.pieces(1))))
    assert "lm_head.weight" not in {chunk.name for chunk in chunks}

    for damaged in (chunks[:-1], chunks[:3] + chunks[4:], chunks[:2] + chunks[1:], chunks[::-1]):
        with pytest.raises(JobError, match=r"came without|have no place"):
            target.receive(damaged, 1)
        assert target.version == 0
        with pytest.raises(JobError, match="partly updated"):
            target.at(0)
    target.receive(chunks, 1)
    torch.testing.assert_close(weights(target), weights(source), atol=0, rtol=0)
    assert target.at(1).module.lm_head.weight is target.model.module.model.embed_tokens.weight
