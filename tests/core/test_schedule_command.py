"""`rlhfuse schedule`: its files, its table and its refusals."""

import json
from xml.etree import ElementTree

import pytest

from rlhfuse.cli import main

LARGE = {"stages": 4, "microbatches": 4, "forward": 2, "backward": 4, "activation": 1.1}
SMALL = {"stages": 2, "microbatches": 2, "forward": 1, "backward": 2, "activation": 1}


def problem(large=None, small=None, **fields):
    return {"devices": 4, "models": [LARGE | (large or {}), SMALL | (small or {})], "note": "ignored"} | fields


@pytest.fixture
def schedule(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments):
        (tmp_path / "problem.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        status = main(["schedule", "problem.json", "--output", "out.json", "--seconds", "0", *arguments])
        return status, capsys.readouterr()

    return run


def makespan_of(queues, models, ops):
    """By relaxation, from the files alone: each task waits for its device and for its micro-batch's last pass."""
    ends = {}
    for _ in range(sum(map(len, queues))):
        for device, queue in enumerate(queues):
            clock = 0
            for model, batch, op in (task.values() for task in queue):
                stages, onward = models[model]["stages"], -1 if model else 1
                source = device + {"F": -onward, "B": onward, "W": 0}[op]
                need = (source, "B" if op == "W" else op) if source // stages == device // stages else None
                need = need or ((device, "F") if op == "B" else ())
                cost = models[model]["forward"] if op == "F" else models[model]["backward"] / (len(ops) - 1)
                ends[model, batch, device, op] = clock = max(clock, ends.get((model, batch, *need), 0)) + cost
    return max(ends.values())


@pytest.mark.parametrize(("ops", "options"), [("FB", []), ("FBW", ["--split-backward"])])
def test_the_table_describes_the_schedule_that_is_written(schedule, tmp_path, ops, options):
    status, printed = schedule(problem(), "--seconds", "1", "--max-memory", "4.4", *options)
    assert status == 0
    queues = json.loads((tmp_path / "out.json").read_text())["devices"]
    wanted = [(model, batch, op) for model, count in enumerate((4, 2)) for batch in range(count) for op in sorted(ops)]
    assert [sorted(tuple(task.values()) for task in queue) for queue in queues] == [wanted] * 4

    rows = {line[:12].strip(): line[12:].split() for line in printed.out.splitlines()[2:6]}
    assert rows[""] == ["serial", "greedy", "found", "bound"]
    serial, _, found, bound = map(float, rows["makespan"])
    assert serial > found == makespan_of(queues, [LARGE, SMALL], ops) >= bound
    assert float(rows["peak memory"][2]) <= 4.4
    assert "K1 = 1, K2 = 2" in printed.out
    boxes = ElementTree.parse(tmp_path / "out.svg").findall(".//{*}g/{*}g/{*}rect")
    assert len(boxes) == 2 * 4 * len(wanted)


def test_uneven_stages_sending_and_tensor_parallelism(schedule, tmp_path):
    wide = {"stages": 2, "tensor": 2, "microbatches": 1, "forward": [1, 2], "backward": [3, 4], "send": 0.5}
    status, printed = schedule(problem(wide, {"microbatches": 0}), "--svg", "picture.svg")
    assert status == 0
    assert printed.out.splitlines()[3].split() == ["makespan", *["11"] * 4]
    assert [len(queue) for queue in json.loads((tmp_path / "out.json").read_text())["devices"]] == [2] * 4
    assert (tmp_path / "picture.svg").exists()


def test_a_problem_with_no_work(schedule):
    assert schedule(problem({"microbatches": 0}, {"microbatches": 0}), "--seconds", "1")[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings(schedule, encoding):
    assert schedule(json.dumps(problem()).encode(encoding))[0] == 0


@pytest.mark.parametrize(
    ("content", "arguments", "complaint"),
    [
        (b"{", [], "not valid JSON"),
        (b"\xff\xff\xff", [], "not valid JSON"),
        pytest.param(b"[" * 100_000, [], "nested too deeply", id="deep"),
        pytest.param(b" " * 2**21, [], "larger than a problem may be", id="large"),
        ([], [], "the file: should be a mapping"),
        ({"devices": 4}, [], "models: is required"),
        (problem(devices=True), [], "devices: should be a valid integer"),
        (problem({"stages": 3}), [], "models[0].stages: 4 devices do not divide"),
        (problem({"forward": [1, 2]}), [], "models[0].forward: has 2 numbers for 4 stages"),
        (problem(small={"backward": [1, -2]}), [], "models[1].backward[1]: should be greater than or equal to 0"),
        (problem({"forward": float("nan")}), [], "models[0].forward: should be a finite number"),
        (problem({"sned": 1}), [], "models[0].sned: unknown field; did you mean 'send'?"),
        (problem(small={"microbatches": 9000}), [], "models[1].microbatches: devices x all models' microbatches"),
        (problem({"stages": 3, "tensor": 2}, {"tensor": 3}, devices=6), [], "models[1].tensor"),
        (problem(), ["--max-memory", "1"], "--max-memory: no schedule fits in 1 of memory: the least that one needs"),
        (problem(), ["--max-memory", "nan"], "--max-memory"),
        (problem(), ["--seconds", "-1"], "--seconds"),
        (problem(), ["--seed", "-1"], "--seed"),
        (problem(), ["--output", "missing/out.json"], "--output: cannot write"),
        (problem(), ["--output", "."], "--output: cannot write"),
        (problem(), ["--output", "./problem.json"], "--output: problem.json would overwrite the problem file"),
        (problem(), ["--svg", "out.json"], "--svg: out.json would overwrite --output"),
    ],
)
def test_refusals_name_the_field_and_write_nothing(schedule, tmp_path, content, arguments, complaint):
    status, printed = schedule(content, *arguments)
    assert status == 1
    assert complaint in printed.err
    assert [path.name for path in tmp_path.iterdir()] == ["problem.json"]
