"""Engines on tiny models, and what their samples must be."""

import numpy as np

import making
import plain
import tiny
from rlhfuse_services.generation import torch_engine
from rlhfuse_services.modeling.loading import load_policy
from rlhfuse_services.weights.versioned import Versioned

STOP = (tiny.EOS, tiny.END_OF_TURN)
PROMPTS = [[7], list(range(4, 21)), [0, 9, 9], [0, 5], [8, 8, 8, 8, 8, 8, 8]]


def start(path, device, most_samples=256, prompts=PROMPTS, **sampling):
    sections = {"algorithm": {"groupSize": 3}, "workers": {"generation": {"maxBatchSize": most_samples}}}
    spec = making.spec(path, sampling={"maxNewTokens": 20} | sampling, **sections)
    actor = Versioned("actor", load_policy(path, "", device, spec.sampling))
    engine = torch_engine.TorchEngine(actor, STOP, spec)
    engine.submit([making.group([], index, prompt) for index, prompt in enumerate(prompts)], step=1, weight_version=0)
    return engine, actor


def drain(engine):
    samples = {}
    while not engine.is_idle:
        for group, sample in engine.advance():
            assert samples.setdefault((group.index, sample.member), sample) is sample
    return samples


def assert_drawn_from(samples, model, tolerance=5e-5, **sampling):
    for (index, _), sample in samples.items():
        expected = plain.logprobs(model, PROMPTS[index], sample.completion_ids, **sampling).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=tolerance)
