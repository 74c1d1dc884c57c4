"""`rlhfuse validate`: manifests, overrides, data rows and models."""

import json
import subprocess
import sys

import pytest

from making import EXAMPLES
from rlhfuse.cli import main
from rlhfuse.data.rows import MAX_ROW_CHARACTERS, read_rows
from rlhfuse.spec.job import Data
from rlhfuse.spec.loading import load_job
from running import Job


@pytest.fixture
def job(tmp_path, actor_path):
    return Job(tmp_path, actor_path)


@pytest.fixture
def refusal(job, capsys):
    def validate(*overrides):
        assert main(["validate", str(job.manifest), *(f"--set={override}" for override in overrides)]) == 1
        return capsys.readouterr().err

    return validate


@pytest.mark.parametrize("command", ["validate", "--help"])
def test_answers_without_torch(job, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "rlhfuse", command, str(job.manifest)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "rlhfuse.cli" in imported
    assert not imported & {"torch", "transformers", "grpc"}
    assert ("grpo on 8 rows, 3 steps of 12 samples" if command == "validate" else "usage") in result.stdout


@pytest.mark.parametrize("manifest", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_examples_parse(manifest):
    assert len(read_rows(load_job(manifest).spec.data)) == 16


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.learning_rate=1", "spec.training.learning_rate: unknown field; did you mean 'learningRate'?"),
        ("trainig.steps=1", "spec.trainig: unknown field; did you mean 'training'?"),
        ("algorithm.groupsize=2", "spec.algorithm.groupsize: unknown field; did you mean 'groupSize'?"),
        ("rewards.0.wieght=2", "spec.rewards[0].wieght: unknown field; did you mean 'weight'?"),
        ("models.reference.pth=x", "spec.models.reference.pth: unknown field; did you mean 'path'?"),
        ("algorithm.gamma=1", "spec.algorithm.gamma: unknown field"),
        ("algorithm.name=GRPO", "spec.algorithm.name: unknown value 'GRPO'; did you mean 'grpo'?"),
        ("rewards=[{path: x}]", "spec.rewards[0].type: is required"),
        ("models={}", "spec.models.actor: is required"),
        ("models.actor=gpt2", "spec.models.actor: should be a mapping of fields (got 'gpt2')"),
        ("training.steps=0", "spec.training.steps: should be greater than or equal to 1 (got 0)"),
        ("training.steps=true", "spec.training.steps: should be a number"),
        ("training.learningRate=.nan", "spec.training.learningRate: should be a finite number"),
        ("training.optimizer=adam", "spec.training.optimizer: should be 'adamw' or 'sgd' (got 'adam')"),
        ("metadata.name=../up", "metadata.name: should be up to 63"),
        ("algorithm.groupSize=1", "spec.algorithm.groupSize: should be 2 or more"),
        ("models.critic.path=x", "spec.models.critic: only ppo has a critic"),
        ("workers.trainer.pipelineParallel=2", "trainer.replicas: the trainer has 1 rank(s), which is no multiple"),
        ("workers.trainer={replicas: 3, pipelineParallel: 3}", "has 2 layers, too few for 3 stages"),
        ("workers.trainer={replicas: 4, tensorParallel: 4}", "tensorParallel: 4 should divide the 2 key-value heads"),
        ("workers.trainer={replicas: 2, tensorParallel: 2, backend: torch}", "trainer.backend: only megatron has"),
        ("workers.trainer={replicas: 2, pipelineParallel: 2, fullySharded: true}", "fullySharded: is for the torch"),
        ("workers.trainer={replicas: 1024, devicesPerReplica: 2}", "devicesPerReplica: gives 2,048 ranks"),
        ("workers.generation={replicas: 1, tensorParallel: 2}", "tensorParallel: needs dedicated replicas with engine"),
        ("workers.generation={replicas: 1, tensorParallel: 4, engine: vllm}", "should divide the actor's 2 key-value"),
        ("workers.generation.engine=vllm", "its heads are 8 wide"),
        ("algorithm.importanceCap=0.5", "spec.algorithm.importanceCap: should be greater than or equal to 1"),
        ("workers.trainer.critic={}", "spec.workers.trainer.critic: only ppo has a critic"),
        ("training.miniBatches=13", "spec.training.miniBatches: is more than the 12 samples"),
        ("training.promptsPerStep=1000000", "spec.training.promptsPerStep: gives 4,000,000 samples"),
        ("algorithm.overlongPenalty.bufferTokens=13", "spec.algorithm.overlongPenalty.bufferTokens: is more than"),
        ("rewards.0.function=rewards.py", "spec.rewards[0].function: should look like 'rewards.py:score'"),
        ("rewards.0.function=other.py:f", "spec.rewards[0].function: there is no file"),
        ("data.path=other.jsonl", "spec.data.path: cannot read"),
        ("models.actor.path=./nowhere", "spec.models.actor.path: there is no folder"),
        ("models.actor.path=no/such-model", "spec.models.actor.path: 'no/such-model' is neither a folder"),
        ("models.actor.path=not a name", "spec.models.actor.path: 'not a name' is neither a folder"),
        ("sampling.maxNewTokens=96", "spec.sampling.maxNewTokens: leaves no room for a prompt"),
        ('data.path="a\\0"', "holds a path that cannot be followed"),
        ("rewards.3.weight=1", "'3' is not an index into a list of 1"),
        ("training.steps.x=1", "lies inside a value that has no fields"),
        ("training.steps", "should look like training.steps=3"),
    ],
)
def test_a_mistake_is_named_by_its_path(refusal, override, message):
    assert message in refusal(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold one manifest, and holds 0"),
        ("a: 1\n---\nb: 2", "should hold one manifest, and holds 2"),
        ("- a", "should be a mapping"),
        ("kind: a\nkind: b", "duplicate key"),
        ("spec:\n\tsteps: 1", "line 2"),
        ("a: " + "[" * 2000, "nested too deeply"),
        ("#" * 300_000, "larger than a manifest may be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_manifest_is_refused(job, refusal, text, message):
    job.manifest.write_text(text)
    assert message in refusal()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "is a 'mamba' model; the torch engine runs gemma"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}, "'dynamic' rotary scaling"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "sets quantization_config"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(refusal, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in refusal("models.actor.path=.")


def test_a_reward_model_needs_a_classifier_and_its_label(refusal, tmp_path, actor_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}))
    assert "is a LlamaForCausalLM, not a sequence" in refusal(f"rewards=[{{type: model, path: {actor_path}}}]")
    assert "spec.rewards[0].label: is required" in refusal("rewards=[{type: model, path: .}]")
    assert "did you mean 'POSITIVE'" in refusal("rewards=[{type: model, path: ., label: positive}]")


def test_chat_rows_need_a_chat_template(refusal, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": [{"role": "user", "content": "a"}]}')
    assert "line 2: the prompt is a list of messages" in refusal("models.actor.path=.")


@pytest.mark.parametrize("words", ["--set {steps} --set {size} {job}", "{job} --set {steps} {size}"])
def test_set_may_repeat_or_take_several_overrides(words, job, capsys):
    filled = words.format(steps="training.steps=7", size="algorithm.groupSize=2", job=job.manifest)
    assert main(["validate", *filled.split()]) == 0
    assert "7 steps of 6 samples" in capsys.readouterr().out


def test_overrides_are_typed_and_paths_follow_the_manifest(job, tmp_path):
    overrides = ["spec.training.learningRate=1e-6", "rewards[0].weight=2", "workers.trainer.replicas=2"]
    spec = load_job(job.manifest, overrides).spec
    assert (spec.training.learning_rate, spec.rewards[0].weight, spec.workers.trainer.replicas) == (1e-6, 2, 2)
    assert (spec.data.path, spec.rewards[0].source) == (f"{tmp_path}/prompts.jsonl", f"{tmp_path}/rewards.py")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"My prompts", "not valid JSON"),
        (b'["a"]', "not a JSON object"),
        (b'{"question": "a"}', "no column 'prompt'; set spec.data.promptColumn"),
        (b'{"prompt": 3}', "the prompt should be text or a list of messages, not 3"),
        (b'{"prompt": ""}', "the prompt is empty"),
        (b'{"prompt": [{"role": "user"}]}', "message 1 of the prompt should have"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "not valid JSON (recursion limit exceeded)"),
        (b"x" * (MAX_ROW_CHARACTERS + 1), "the row is longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_its_line(refusal, tmp_path, row, message):
    (tmp_path / "prompts.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + row + b"\n")
    assert f"prompts.jsonl, line 3: {message}" in refusal()


def test_standard_roles_may_have_any_letter_case(tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(json.dumps({"prompt": [{"role": role, "content": "a"} for role in ("User ", "Narrator")]}))
    assert [message["role"] for message in read_rows(Data(path=str(file)))[0].prompt] == ["user", "Narrator"]


def test_rows_as_people_save_them(tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_bytes('\ufeff{"Prompt": "café\u2028"}\r\n\r\n  \r\n{"prompt": "b", "answer": 1}'.encode())
    rows = [(row.line, row.prompt, row.columns) for row in read_rows(Data(path=str(file)))]
    assert rows == [(1, "café\u2028", {}), (4, "b", {"answer": 1})]
