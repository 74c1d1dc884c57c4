from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification, LlamaTokenizer

import plain
import tiny
from rlhfuse.errors import UserError
from rlhfuse.reward_function import Completion
from rlhfuse.spec.rewards import ModelReward, PythonReward
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.text import decode_completion
from rlhfuse_services.reward.model_reward import ModelRewardSource
from rlhfuse_services.reward.python_reward import PythonRewardSource
from running import assert_all_end

CHAT = [{"role": "user", "content": "hi"}]


def completion(text, prompt="so ", **columns):
    return Completion(prompt, columns, text, [7] * len(text))


def model_scores(path, device, completions, **fields):
    return ModelRewardSource(ModelReward(type="model", path=path, **fields), "field", device, 200).score([completions])


def last_token_outputs(path, words, text):
    model = plain.load(path, AutoModelForSequenceClassification)
    hidden = model.base_model(torch.tensor([words(text, add_special_tokens=False).input_ids])).last_hidden_state
    return model.score(hidden)[0, -1].detach()


def test_a_reward_model_reads_the_last_token_with_its_own_tokenizer_in_any_batch(tmp_path, device):
    words = tiny.tokenizer(tiny.PIECES[::-1])
    path, texts = tiny.save_classifier(tmp_path, tokenizer=words), ["yes", "no", "", "well then perhaps", "okay"]
    scores = model_scores(path, device, [completion(text, CHAT) for text in texts] + [completion("plain")])
    read = [f"<s>u:hi</s>a:{text}</s>" for text in texts] + ["<s>so plain"]
    assert [s.value for s in scores] == pytest.approx(
        [float(last_token_outputs(path, words, t)) for t in read], abs=1e-5
    )


def test_a_label_gives_its_probability(tmp_path, device):
    path = tiny.save_classifier(tmp_path, num_labels=3, id2label={0: "bad", 1: "fine", 2: "good"})
    (score,) = model_scores(path, device, [completion("yes")], label="fine", input="completion")
    assert score.value == pytest.approx(
        float(last_token_outputs(path, tiny.tokenizer(), "<s>yes").softmax(0)[1]), abs=1e-6
    )


def test_the_completion_survives_a_cut_which_is_counted(tmp_path, device):
    path = tiny.save_classifier(tmp_path, "gpt2", max_position_embeddings=8)
    cut, whole = model_scores(path, device, [completion("yes", "a very long prompt "), completion("yes", "mpt ")])
    assert (cut.input_was_cut, whole.input_was_cut) == (True, False)
    assert cut.value == pytest.approx(whole.value, abs=1e-6)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_encoders_take_long_and_padded_texts(family, tmp_path, device):
    words = tiny.tokenizer(template="<s> $A </s>", chat_template=None)
    path = tiny.save_classifier(tmp_path, family, tokenizer=words, intermediate_size=16, max_position_embeddings=16)
    batch = [completion(text, CHAT) for text in ("x" * 40, "abcdefgh", "abcdefg")]
    together = model_scores(path, device, batch)
    alone = [model_scores(path, device, [one])[0].value for one in batch]
    assert [score.value for score in together] == pytest.approx(alone, abs=1e-5)
    assert [score.input_was_cut for score in together] == [True, False, False]


@pytest.fixture
def python_scores(tmp_path):
    sources = []

    def score(code, *groups, **fields):
        (tmp_path / "rewards.py").write_text(code)
        reward = PythonReward(type="python", function=f"{tmp_path}/rewards.py:score", **fields)
        sources.append(PythonRewardSource(reward, "field", []))
        return sources[-1].score([[completion(text) for text in texts] for texts in groups])

    yield score
    for source in sources:
        source.close()


@pytest.mark.parametrize(
    ("mishap", "failure"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("time.sleep(600)", "no answer within timeoutSeconds (2)"),
        ("os._exit(3)", "process died"),
        ("sys.exit(3)", "SystemExit"),
    ],
)
def test_one_bad_sample_fails_alone(python_scores, mishap, failure):
    code = "import os, sys, time\ndef score(completions):\n"
    code += f"    return [{mishap} if c == 'x' else len(c) for c in completions]"
    first, bad, last = python_scores(code, ["a", "x", "abc"], timeoutSeconds=2)
    assert (first.value, bad.value, last.value) == (1, None, 3)
    assert failure in bad.failure


def test_a_function_has_the_main_thread_and_not_the_jobs_token(python_scores, monkeypatch):
    monkeypatch.setenv("RLHFUSE_TOKEN", "secret")
    code = (
        "import os, signal\ndef score(solution_str):\n"
        "    signal.signal(signal.SIGALRM, signal.SIG_IGN)\n    return 'RLHFUSE_TOKEN' not in os.environ"
    )
    assert python_scores(code, ["a"])[0].value == 1


def test_a_list_of_the_wrong_length_is_an_error(python_scores):
    with pytest.raises(UserError, match="returned a list of length 1 for 2 completions"):
        python_scores("def score(completions):\n    return [1]", ["a", "b"])


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_batch_is_one_group_whatever_else_is_scored(python_scores, keyword):
    code = f"{keyword} score(completions):\n    return [len(completions)] * len(completions)"
    assert [score.value for score in python_scores(code, "ab", "cde")] == [2, 2, 3, 3, 3]


@pytest.mark.parametrize("mishap", ["os._exit(3)", "time.sleep(600)", "raise ValueError", "raise SystemExit"])
def test_async_calls_overlap_and_a_bad_sample_fails_alone(tmp_path, mishap):
    (tmp_path / "judge.py").write_text(f"""
import asyncio, os, time
pair = asyncio.Barrier(2)
async def score(solution_str):
    if solution_str == "bad":
        {mishap}
    await (pair.wait() if solution_str == "pair" else asyncio.sleep(0.2))
    return len(solution_str)
""")
    reward = PythonReward(type="python", function=f"{tmp_path}/judge.py:score", timeoutSeconds=2)
    source = PythonRewardSource(reward, "field", [])

    def values(*texts):
        with ThreadPoolExecutor(len(texts)) as threads:
            return [score.value for (score,) in threads.map(lambda text: source.score([[completion(text)]]), texts)]

    try:
        assert values("a", "bad", "abcde") == [1, None, 5]
        assert values("pair", "pair") == [4, 4]  # each waits for the other
    finally:
        source.close()


def test_a_time_out_ends_what_the_function_started(python_scores, tmp_path):
    code = (
        "import pathlib, subprocess\ndef score(solution_str):\n    child = subprocess.Popen(['sleep', '600'])\n"
        "    pathlib.Path(__file__).with_name('pid').write_text(str(child.pid))\n    child.wait()"
    )
    assert python_scores(code, "a", timeoutSeconds=2)[0].value is None
    pid = int((tmp_path / "pid").read_text())
    assert_all_end([process for process in psutil.process_iter() if process.pid == pid])


def test_a_sentencepiece_completion_joins_its_prompt_with_its_space(tmp_path, device):
    pieces = ["<unk>", "<s>", "</s>", "\u2581was", "\u2581great", "ly"]
    words = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    assert decode_completion(words, [1, 3], [4, 2]) == ("great", " ")
    assert decode_completion(words, [1, 4], [5]) == ("ly", "")
    batch = [Completion("was", {}, "great", [4], " "), completion("great", "was ")]
    joined, whole = model_scores(tiny.save_classifier(tmp_path), device, batch)
    assert joined.value == pytest.approx(whole.value, abs=1e-6)


def test_rewards_keep_their_digits_under_bfloat16_compute(tmp_path, device):
    (score,) = model_scores(tiny.save_classifier(tmp_path), Device(device.place, torch.bfloat16), [completion("yes")])
    assert score.value != float(torch.tensor(score.value).bfloat16())
