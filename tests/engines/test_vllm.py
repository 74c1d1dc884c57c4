"""The engine contract, on the real vLLM. An engine takes seconds to start, so the tests share a few."""

import json
import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import making
import plain
import tiny
from decoding import drain
from rlhfuse.errors import JobError, UserError
from rlhfuse.model_config import FAMILIES
from rlhfuse.planning.work import Activity
from rlhfuse_proto.v1.migration_pb2 import AdoptRequest
from rlhfuse_services.generation.torch_engine import TorchEngine
from rlhfuse_services.generation.vllm import weights
from rlhfuse_services.generation.vllm.engine import VllmEngine
from rlhfuse_services.migration import service
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.loading import fingerprint, load_policy
from rlhfuse_services.modeling.skeleton import build_skeleton, stored_tensors
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.codec import decode_group, encode_group

SHAPE = {"head_dim": 32, "hidden_size": 64, "max_position_embeddings": 160}  # narrower heads have no kernel
# With blocks of 32 tokens: less than one, exactly two shared ones, and more than two.
PROMPTS = [[7], *(np.random.default_rng(size).integers(4, tiny.VOCABULARY, size).tolist() for size in (20, 65, 75))]
PLACE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
NEW_TOKENS = 40


def spec_of(path, generation=None, **sampling):
    workers = {"generation": {"engine": "vllm", "replicas": 1} | (generation or {})}
    return making.spec(
        path, algorithm={"groupSize": 3}, sampling={"maxNewTokens": NEW_TOKENS} | sampling, workers=workers
    )


@contextmanager
def started(spec, stop=(), **arguments):
    with mock.patch.dict(os.environ, RLHFUSE_TEST_VLLM_ARGUMENTS=json.dumps(arguments)):
        engine = VllmEngine(build_skeleton(spec, "actor"), stop, spec, Device(PLACE), sleeps=True)
    try:
        yield engine
    finally:
        engine.process.close()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("actor"), **SHAPE)


@pytest.fixture(scope="module")
def sampling(path):
    """It schedules a step ahead, as it does on a GPU."""
    with started(spec_of(path, temperature=1.3, topP=0.9), async_scheduling=True) as engine:
        yield engine


@pytest.fixture(scope="module")
def greedy(path):
    with started(spec_of(path, topK=1)) as one, started(spec_of(path, topK=1), async_scheduling=True) as other:
        yield one, other


def groups():
    return [making.group([], index, prompt) for index, prompt in enumerate(PROMPTS)]


def generate(engine, step=1):
    engine.submit(groups(), step, engine.weights.version)
    return drain(engine)


def tokens_of(samples):
    return {key: sample.completion_ids.tolist() for key, sample in samples.items()}


def assert_drawn_from(samples, model, **sampling):
    assert len(samples) == 3 * len(PROMPTS)
    for (index, _), sample in samples.items():
        expected = plain.logprobs(model, PROMPTS[index], sample.completion_ids, **sampling).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


def prefilled(engine):
    return sum(span.work.units for span in engine._device.timeline.take() if span.activity is Activity.PREFILL)


def pieces_of(path, version=0):
    return Versioned("actor", load_policy(path, "", Device(PLACE), spec_of(path).sampling), version=version).pieces(
        version
    )


def move(source, destination, meddle=list, after=5, step=1):
    """Through the migration service, with a list in the place of the network. Returns its receipt and the samples."""
    source.submit(groups(), step, destination.weights.version)
    for _ in range(after):
        assert not source.advance()
    giver, taker = (service.MigrationService(each, each._device, 60) for each in (source, destination))
    lifted = [replace(g, prompt_ids=groups()[g.index].prompt_ids) for g in map(decode_group, giver.Lift(None, None))]
    assert source.is_idle
    stub = mock.Mock(FetchCaches=lambda wanted, **_: iter(meddle(giver.FetchCaches(wanted, None))))
    request = AdoptRequest(groups=map(encode_group, lifted), step=step, cache_source="127.0.0.1:1")
    request.weight_version = destination.weights.version
    prefilled(destination)
    with mock.patch.multiple(service, MigrationStub=lambda _: stub, connect=mock.MagicMock(), credentials=tuple):
        return taker.Adopt(request, None), drain(destination)


def forget(*engines):
    """Or the prefix cache would stand in for what a test means to move."""
    for engine in engines:
        engine.make_room()


def test_greedy_tokens_are_those_of_transformers(greedy, path):
    model = plain.load(path)
    for (index, _), sample in generate(greedy[0]).items():
        assert (
            sample.completion_ids.tolist()
            == plain.logits(model, PROMPTS[index], sample.completion_ids).argmax(1).tolist()
        )
        assert (sample.length, sample.stopped) == (NEW_TOKENS, False)


def test_logprobs_are_those_of_the_distribution_that_was_sampled(sampling, path):
    first, again, next_step = generate(sampling), generate(sampling), generate(sampling, step=2)
    assert_drawn_from(first, plain.load(path), temperature=1.3, top_p=0.9)
    assert tokens_of(first) == tokens_of(again) != tokens_of(next_step)
    assert len({tuple(tokens) for tokens in tokens_of(first).values()}) == len(first)


def test_a_group_shares_its_prompts_full_blocks(sampling):
    forget(sampling)
    prefilled(sampling)
    generate(sampling)
    block = sampling.cache_layout.block_tokens
    assert prefilled(sampling) == sum(len(p) - 1 + 2 * ((len(p) - 1) % block) for p in PROMPTS)


@pytest.mark.parametrize("direction", [1, -1], ids=["to one that schedules ahead", "from it"])
def test_a_request_moved_in_mid_block_goes_on_identically(greedy, direction):
    source, destination = greedy[::direction]
    unmoved = generate(source)
    forget(*greedy)
    receipt, moved = move(source, destination)
    assert (tokens_of(moved), prefilled(destination), receipt.fallbacks) == (tokens_of(unmoved), 0, 0)
    assert receipt.cache_bytes > 0


def test_a_zeroed_cache_does_not(greedy, monkeypatch):
    unmoved, receive = generate(greedy[0]), service.receive
    monkeypatch.setattr(service, "receive", lambda *a: [[layer * 0 for layer in layers] for layers in receive(*a)])
    forget(*greedy)
    receipt, moved = move(*greedy)
    forget(*greedy)
    assert receipt.fallbacks == 0
    assert all(tokens_of(moved)[key] != tokens for key, tokens in tokens_of(unmoved).items() if key[0])


@pytest.mark.parametrize(
    ("meddle", "failure"),
    [
        (lambda sent: list(sent)[:-1], "cut short"),
        (
            lambda sent: [type(c)(weight_version=0, label=c.label, checksum=c.checksum ^ 1, data=c.data) for c in sent],
            "damaged",
        ),
        (lambda sent: [chunk for chunk in sent for _ in range(2)], "another step, sample, place"),
        (
            lambda sent: [type(c)(weight_version=7, label=c.label, checksum=c.checksum, data=c.data) for c in sent],
            "version 7",
        ),
    ],
    ids=["cut short", "a bit flipped", "replayed", "old weights"],
)
def test_a_bad_transfer_is_refused_recomputed_and_counted(greedy, meddle, failure):
    unmoved = generate(greedy[0])
    forget(*greedy)
    receipt, moved = move(*greedy, meddle)
    assert failure in receipt.failure
    assert receipt.fallbacks > 0 < prefilled(greedy[1])
    assert tokens_of(moved) == tokens_of(unmoved)


def test_unlike_workers_fall_back_to_tokens(greedy, path):
    spec = spec_of(path, topK=1)
    source = TorchEngine(Versioned("actor", load_policy(path, "", Device(PLACE), spec.sampling)), (), spec)
    receipt, moved = move(source, greedy[0], after=1)
    assert (receipt.fallbacks, receipt.cache_bytes, "layout" in receipt.failure) == (len(moved), 0, True)
    assert tokens_of(moved) == tokens_of(generate(greedy[0]))


def test_samples_that_have_not_begun_move_too(greedy):
    receipt, moved = move(*greedy, after=0)
    assert (receipt.fallbacks, tokens_of(moved)) == (0, tokens_of(generate(greedy[0])))


def test_a_moved_sample_never_replays_its_random_numbers(sampling, path):
    seeds, call = [], sampling.process.call

    def noting(method, *arguments):
        seeds.extend(request.seed for request in arguments[0]) if method == "add" else None
        return call(method, *arguments)

    with mock.patch.object(sampling.process, "call", noting):
        _, moved = move(sampling, sampling)
    assert len(set(seeds)) == 2 * len(moved)
    assert_drawn_from(moved, plain.load(path), temperature=1.3, top_p=0.9)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_reaches_every_tensor_and_no_cached_prefix_survives_it(family, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_ELEMENTS", 5000)
    shape = {
        "gpt2": {"hidden_size": 128, "max_position_embeddings": 160, "scale_attn_by_inverse_layer_idx": False},
        "qwen2": SHAPE | {"use_sliding_window": False, "layer_types": None, "hidden_size": 128},
    }.get(family, SHAPE)
    old, new = (tiny.save(tmp_path / str(seed), family, seed=seed, **shape) for seed in (0, 1))
    stop = (tiny.EOS, tiny.END_OF_TURN)
    with started(spec_of(old), stop) as engine:
        assert_drawn_from(samples := generate(engine), plain.load(old))
        assert any(s.length < NEW_TOKENS for s in samples.values())
        assert all(s.stopped == (s.completion_ids[-1] in stop) for s in samples.values())
        assert not any(set(s.completion_ids[:-1].tolist()) & set(stop) for s in samples.values())
        engine.weights.receive(pieces_of(new), 1)
        assert_drawn_from(samples := generate(engine), plain.load(new))
        assert {sample.weight_version for sample in samples.values()} == {1}


def test_an_incomplete_update_fails_and_a_whole_one_after_sleep_mends_it(path, tmp_path):
    new = tiny.save(tmp_path, seed=1, **SHAPE)
    with started(spec_of(path)) as engine:
        generate(engine)
        with pytest.raises(JobError, match=r"came without model\.norm\.weight"):
            engine.weights.receive(pieces_of(new)[:-1], 1)
        with pytest.raises(JobError, match="partly updated from version 0"):
            generate(engine)
        engine.make_room()
        engine.weights.receive(pieces_of(new), 5)
        engine.make_room()  # with only its weights awake
        assert_drawn_from(generate(engine), plain.load(new))


def test_a_cache_from_which_blocks_have_slid_is_not_moved(tmp_path):
    path = tiny.save(tmp_path, "mistral", **SHAPE)
    with started(spec_of(path)) as engine:
        receipt, moved = move(engine, engine)
        assert receipt.fallbacks == 0
        assert_drawn_from(moved, plain.load(path))


def test_tensor_parallel_workers_load_and_move_their_own_slices(path, tmp_path):
    if PLACE.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    new = tiny.save(tmp_path, seed=1, **SHAPE)
    with started(spec_of(path, {"tensorParallel": 2})) as engine:
        engine.weights.receive(pieces_of(new), 1)
        lift = engine.lift
        with mock.patch.object(engine, "lift", lambda: (lift(), engine.make_room())[0]):
            receipt, moved = move(engine, engine)
        assert (receipt.fallbacks, prefilled(engine)) == (0, 0)
        assert_drawn_from(moved, plain.load(new))


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "ended with status -9"), (signal.SIGSTOP, "stopped answering")]
)
def test_a_vllm_that_dies_or_freezes_is_named(path, number, message):
    with started(spec_of(path)) as engine:
        engine.process.expect_answers_within(1)
        engine.process._process.send_signal(number)
        with pytest.raises(JobError, match=message):
            generate(engine)


def test_vllm_is_kept_quiet_and_to_itself(sampling):
    variables = psutil.Process(sampling.process._process.pid).environ()
    assert (variables["VLLM_NO_USAGE_STATS"], variables["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert variables["VLLM_CACHE_ROOT"].endswith("gpu-0")


def test_weights_that_transformers_would_ignore_are_ignored(tmp_path):
    path, file = tiny.save(tmp_path, **SHAPE), tmp_path / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(stored | {"v_head.summary.weight": torch.ones(1, 64)}, file, {"format": "pt"})
    with started(spec_of(path)) as engine:
        assert_drawn_from(generate(engine), plain.load(path))


def test_a_model_that_vllm_refuses_is_named(tmp_path):
    with (
        pytest.raises(UserError, match="engine: vLLM did not start"),
        started(spec_of(tiny.save(tmp_path, "gpt2"))),
    ):
        pass


def test_a_run_may_resume_on_another_engine(family_path):
    spec = making.spec(family_path)
    stored = (tensor for _, tensor in stored_tensors(build_skeleton(spec, "actor"), spec, "actor"))
    assert fingerprint(stored) == fingerprint(plain.load(family_path).parameters())
