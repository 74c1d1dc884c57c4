from collections import deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import making
import plain
from decoding import PROMPTS, STOP, assert_drawn_from, drain, start
from rlhfuse.errors import JobError
from rlhfuse_services.generation.batch import Batch, Decoding, fit_capacity
from rlhfuse_services.generation.sampler import Sampler
from rlhfuse_services.modeling.device import Device


@pytest.mark.parametrize("most_samples", [1, 7, 256])
def test_samples_have_the_logprobs_that_transformers_gives(family_path, device, most_samples):
    samples = drain(start(family_path, device, most_samples, temperature=1.3)[0])
    assert len(samples) == 15
    assert_drawn_from(samples, plain.load(family_path), temperature=1.3)
    for sample in samples.values():
        assert not set(sample.completion_ids[:-1]) & set(STOP)
        assert sample.stopped == (sample.completion_ids[-1] in STOP)
        assert sample.stopped or sample.length == 20


def test_prompts_of_one_token(actor_path, device):
    assert_drawn_from(drain(start(actor_path, device, prompts=PROMPTS[:1])[0]), plain.load(actor_path))


def test_decoding_in_bfloat16(family_path, device):
    samples = drain(start(family_path, Device(device.place, torch.bfloat16))[0])
    assert_drawn_from(samples, plain.load(family_path), tolerance=0.2)


def test_top_k_of_one_is_greedy(actor_path, device):
    model = plain.load(actor_path)
    for (index, _), sample in drain(start(actor_path, device, topK=1)[0]).items():
        best = plain.logits(model, PROMPTS[index], sample.completion_ids).argmax(1)
        assert (sample.completion_ids.tolist(), sample.logprobs.any()) == (best.tolist(), False)


def test_nothing_of_old_weights_survives_an_update(actor_path, device):
    engine, actor = start(actor_path, device)
    drain(engine)
    oracle = plain.load(actor_path)
    for tensor in [*actor.model.module.parameters(), *oracle.parameters()]:
        tensor.data *= 1.1
    actor.publish(1)
    groups = [making.group([], index, prompt) for index, prompt in enumerate(PROMPTS)]
    with pytest.raises(JobError, match="at version 1, and 0 is needed"):
        engine.submit(groups, step=1, weight_version=0)
    engine.submit(groups, step=2, weight_version=1)
    assert_drawn_from(samples := drain(engine), oracle)
    assert {sample.weight_version for sample in samples.values()} == {1}


def test_a_diverged_actor_is_named(actor_path, device):
    engine, actor = start(actor_path, device)
    actor.model.module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(JobError, match="logits are not finite"):
        engine.advance()


def test_draws_follow_the_distribution():
    shares = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.01, 0.09, 0.0, 0.2, 0.02, 0.08, 0.1])
    sampler, draws = Sampler(len(shares), seed=0), 40_000
    tokens, logprobs = sampler.draw(shares.log().expand(draws, -1), [sampler.noise_for(1, 0, 0)] * draws)
    counts, expected = tokens.bincount(minlength=len(shares)), shares * draws
    assert counts[shares == 0].sum() == 0
    assert ((counts - expected).square() / expected)[shares > 0].sum() < 26.1  # chi-squared, 8 degrees, p = 0.001
    torch.testing.assert_close(logprobs, shares[tokens].log())


def test_a_draw_depends_on_its_key_alone():
    logits = torch.zeros(1, 50_000)

    def draw(seed=0, step=1, group=2, member=3, position=4):
        sampler = Sampler(50_000, seed)
        return int(sampler.draw(logits, [sampler.noise_for(step, group, member, position)])[0])

    sampler = Sampler(50_000, 0)
    stream = sampler.noise_for(1, 2, 3)
    assert [int(sampler.draw(logits, [stream])[0]) for _ in range(5)][-1] == draw()
    assert len({draw(), draw(seed=1), draw(step=2), draw(group=3), draw(member=2), draw(position=5)}) == 6


def test_rounding_noise_almost_never_flips_a_draw():
    generator, sampler = torch.Generator().manual_seed(0), Sampler(50_000, 0)
    flips = 0
    for group in range(8):
        logits = 2 * torch.randn(250, 50_000, generator=generator)
        noisy = logits + 1e-5 * (torch.randn(50_000, generator=generator) + torch.rand(250, 1, generator=generator))
        one, other = (sampler.draw(rows, [sampler.noise_for(1, group, 0)] * 250)[0] for rows in (logits, noisy))
        flips += int((one != other).sum())
    assert flips <= 1


@given(st.lists(st.lists(st.integers(1, 9), min_size=3, max_size=3), min_size=1, max_size=8), st.integers(1, 400))
def test_the_batch_serves_every_sample_once_within_its_capacity(lengths, tokens):
    groups = [making.group([], index, range(index + 1)) for index in range(len(lengths))]
    waiting = deque([Decoding(group, member) for member in range(3)] for group in groups)
    batch, served, cache = Batch(fit_capacity(waiting, 9, 12, tokens)), [], {}
    while waiting or batch.slots:
        known = len(batch.slots)
        batch.admit(waiting)
        cache |= dict(list(enumerate(batch.slots))[known:])
        assert 0 < len(batch.slots) <= batch.capacity.slots <= 12
        assert set(batch.rows) == {decoding.group for decoding in batch.slots}
        assert len(batch.rows) <= batch.capacity.rows
        for decoding in batch.slots:
            decoding.token_ids.append(0)
        finished = [one for one in batch.slots if len(one.token_ids) == lengths[one.group.index][one.member]]
        served += [(one.group.index, one.member) for one in finished]
        for source, target in batch.remove(finished)[0]:
            cache[target] = cache[source]
        assert [cache[slot] for slot in range(len(batch.slots))] == batch.slots
    assert sorted(served) == [(index, member) for index in range(len(lengths)) for member in range(3)]
