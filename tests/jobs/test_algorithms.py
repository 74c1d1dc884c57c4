"""Whole runs, replayed by the plain reference."""

import pytest
import torch

import plain
import tiny
from rlhfuse_services.modeling.loading import load_tokenizer
from running import Job

TWO_REWARDS = [
    {"type": "python", "function": "rewards.py:vowels"},
    {"type": "python", "function": "rewards.py:sometimes", "weight": -0.5},
]
ADAMW = {"optimizer": "adamw", "learningRate": 3e-3, "adamEpsilon": 1e-4, "weightDecay": 0.1}
MANY_UPDATES = {"miniBatches": 2, "epochs": 2}
CASES = {
    "grpo": {"rewards": TWO_REWARDS, "sampling": {"temperature": 0.7}, "training": ADAMW | {"microBatchTokens": 16}},
    "dr-grpo": {
        "algorithm": {"normalizeAdvantages": False, "lossAggregation": "constant", "klCoefficient": 0},
        "training": {"maxGradNorm": None, "schedule": "linear"},
    },
    "dapo": {
        "algorithm": {"clipRangeHigh": 0.28, "maskTruncated": True, "overlongPenalty": {"bufferTokens": 8}},
        "sampling": {"topK": 28, "topP": 0.95},
        "training": MANY_UPDATES | {"learningRate": 0.2},
    },
    "rloo": {"algorithm": {"name": "rloo", "lossAggregation": "sequence"}, "rewards": TWO_REWARDS},
    "reinforce": {"algorithm": {"name": "reinforce", "groupSize": 1}, "training": {"promptsPerStep": 10}},
    "ppo": {
        "algorithm": {"name": "ppo", "gamma": 0.9, "gaeLambda": 0.8, "valueClipRange": 0.05},
        "rewards": TWO_REWARDS,
        "training": MANY_UPDATES | {"learningRate": 0.1, "criticLearningRate": 0.02},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_updates_equal_the_plain_reference(case, tmp_path, actor_path):
    models = {}
    if case == "ppo":
        models["critic"] = {"path": tiny.save_classifier(tmp_path / "critic", "mistral", seed=1, hidden_size=16)}
    if case in ("ppo", "rloo"):
        models["reference"] = {"path": tiny.save(tmp_path / "reference", seed=2)}
    job = Job(tmp_path, actor_path, models=models, **CASES[case]).run()

    oracle = plain.Trainer(job.spec)
    for line in job.metrics:
        loss, samples = oracle.step(line["step"], job.samples(line["step"]))
        assert line["loss"] == pytest.approx(loss, abs=1e-4)
        assert line["logprob_gap"] < 1e-4
        assert line["failed_rewards"] == sum(sample["reward"] is None for sample in samples)
        for sample in samples:
            assert sample["logprobs"] == pytest.approx(sample["old"].tolist(), abs=1e-4)
            expected = None if sample["reward"] is None else float(torch.as_tensor(sample["advantages"]).mean())
            assert sample["advantage"] == pytest.approx(expected, abs=1e-3)
        if job.spec.reference:
            gaps = torch.cat(
                [sample["reference"] - sample["old"] for sample in samples if sample["reward"] is not None]
            )
            assert line["kl"] == pytest.approx(float((gaps.exp() - gaps - 1).mean()), rel=1e-3, abs=1e-6)

    trained, start = plain.load(job.output / "model"), plain.load(actor_path)
    torch.testing.assert_close(trained.state_dict(), oracle.actor.state_dict(), atol=2e-5, rtol=0)
    assert (trained.lm_head.weight - start.lm_head.weight).abs().max() > 2e-3
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert any(line["clip_share"] for line in job.metrics) == (case in ("dapo", "ppo"))
    assert any(line["failed_rewards"] for line in job.metrics) == ("rewards" in CASES[case])


def test_dynamic_sampling_replaces_tied_groups(tmp_path, actor_path):
    code = "def vowels(completion_ids, tied):\n    return [0 if t else sum(i) for i, t in zip(completion_ids, tied)]"
    rows = [{"prompt": "row", "tied": index in (0, 2, 3)} for index in range(8)]
    changes = {"algorithm": {"dynamicSampling": {}}, "data": {"shuffle": False}, "training": {"promptsPerStep": 2}}
    job = Job(tmp_path, actor_path, rows, code, **changes).run("training.steps=2")

    def trained_on(step):
        return {sample["prompt_index"]: sample["advantage"] is not None for sample in job.samples(step)}

    assert trained_on(1) == {0: False, 1: True, 2: False, 3: False, 4: True}
    assert trained_on(2) == {5: True, 6: True}


def test_chat_rows_long_rows_and_a_bfloat16_checkpoint(tmp_path):
    actor = tiny.save(tmp_path / "actor", dtype=torch.bfloat16)
    chat = [{"role": "user", "content": "hi"}]
    rows = [{"prompt": chat}, {"prompt": "x" * (tiny.WINDOW - 12)}, {"prompt": "y" * (tiny.WINDOW - 13)}]
    training = {"optimizer": "adamw", "learningRate": 1e-6, "promptsPerStep": 2, "steps": 2}
    job = Job(tmp_path, actor, rows, data={"shuffle": False}, algorithm={"groupSize": 16}, training=training).run()

    samples, words = job.samples(1) + job.samples(2), load_tokenizer(str(job.output / "model"), "")
    assert [line["skipped_prompts"] for line in job.metrics] == [1, 1]
    assert "1 of the 3 rows that this run reaches are longer than 84 tokens" in job.printed
    assert {sample["prompt_index"] for sample in samples} == {0, 2}
    assert words.decode(samples[0]["prompt_ids"]) == "<s>u:hi</s>a:"
    stopped = [sample["completion_ids"] for sample in samples if sample["finish_reason"] == "stop"]
    assert {ids[-1] for ids in stopped} == {tiny.EOS, tiny.END_OF_TURN}
    assert {len(sample["completion_ids"]) for sample in samples if sample["finish_reason"] == "length"} == {12}
    assert any(words.convert_tokens_to_ids("ab") in sample["completion_ids"] for sample in samples)
    assert max(line["logprob_gap"] for line in job.metrics) < 1e-4

    start = plain.load(actor).state_dict()
    for name, tensor in job.weights.items():
        assert tensor.dtype == torch.float32
        assert 0 < (tensor - start[name]).abs().median() < 3e-6
