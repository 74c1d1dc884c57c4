import pytest

from rlhfuse.errors import UserError
from rlhfuse.reward_function import Completion, RewardFunction
from rlhfuse.spec.rewards import PythonReward

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # restores sys.path afterwards

    def load(code, columns=(), file="rewards.py"):
        (tmp_path / file).write_text(code)
        return RewardFunction(PythonReward(type="python", function=f"{tmp_path / file}:score"), "field", columns)

    return load


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_trl_functions_get_lists_by_keyword(load, keyword):
    code = f"""
{keyword} score(prompts, completions, completion_ids, **columns):
    assert prompts == ["so", {CHAT}]
    assert completions == ["yes", [{{"role": "assistant", "content": "no"}}]]
    assert (completion_ids, columns) == ([[1], [2, 3]], {{"level": [1, None]}})
    return [0.5, None]
"""
    batch = [Completion("so", {"level": 1}, "yes", [1]), Completion(CHAT, {}, "no", [2, 3])]
    assert load(code, ["level"])([batch]) == [0.5, None]


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize("answer", ["2", "{'score': 2, 'note': 'x'}"])
def test_verl_functions_get_one_sample(load, keyword, answer):
    code = f"""
{keyword} score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, solution_str, ground_truth, extra_info) == ("gsm8k", "yes", "72", {{"index": 4}})
    return {answer}
"""
    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": "72"}, "extra_info": {"index": 4}}
    assert load(code)([[Completion(CHAT, columns, "yes", [1])] * 2]) == [2, 2]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("[True, False]", [1, 0]),
        ("(2**40 + 1, -3)", [2**40 + 1, -3]),
        ("numpy.array([0.1, 7])", [0.1, 7]),
        ("[numpy.bool_(True), numpy.float32(0.5)]", [1, 0.5]),
        ("torch.tensor([0.8984375, 256], dtype=torch.bfloat16)", [0.8984375, 256]),
    ],
)
def test_any_kind_of_number_loses_nothing(load, answer, expected):
    function = load(f"import numpy, torch\ndef score(completions):\n    return {answer}")
    assert function([[Completion("so", {}, "yes", [1])] * 2]) == expected


@pytest.mark.parametrize(("answer", "message"), [("0.5", "should return a list"), ("['1']", "where a number or None")])
def test_an_answer_of_the_wrong_kind_is_an_error(load, answer, message):
    with pytest.raises(UserError, match=message):
        load(f"def score(completions):\n    return {answer}")([[Completion("so", {}, "yes", [1])]])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def score(completions, answr): ...", "needs 'answr'.*did you mean 'answer'"),
        ("def score(completion): ...", "needs 'completion'.*did you mean 'completions'"),
        ("def scores(completions): ...", "has no function 'score'; did you mean 'scores'"),
        ("\nimport no_such_module", r"ModuleNotFoundError.*rewards\.py, line 2"),
        ("def score(:", "SyntaxError.*line 1"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_bad_function_is_refused_when_it_loads(load, code, message):
    with pytest.raises(UserError, match=f"^field.function: .*{message}"):
        load(code, ["answer"])


def test_a_file_may_import_its_neighbours_and_share_a_standard_name(load, tmp_path):
    (tmp_path / "neighbour_of_reward.py").write_text("BASE = 3")
    code = "import math, neighbour_of_reward as n\ndef score(solution_str):\n    return math.floor(n.BASE + 0.5)"
    assert load(code, file="math.py")([[Completion("so", {}, "yes", [1])]]) == [3]
