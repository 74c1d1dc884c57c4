"""`rlhfuse plan` from a device's stated figures."""

import json

import pytest
from ruamel.yaml import YAML
from transformers import AutoConfig, AutoModelForCausalLM

from rlhfuse.cli import main
from rlhfuse.planning.sizes import ModelSize, Network
from rlhfuse.spec.workers import Workers
from running import Job

H200 = ["--device", "989", "141", "4800", "100"]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False, "model_type": "llama"}


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    job = Job(tmp_path / "job", str(tmp_path), sampling={"maxNewTokens": 2048}, training={"promptsPerStep": 64})

    def run(*arguments):
        return main(["plan", str(job.manifest), *arguments]), capsys.readouterr()

    return run


def step_seconds(line):
    return float(line[17:].split()[4])


def test_sizes_are_those_of_transformers(family_path):
    config = AutoConfig.from_pretrained(family_path)
    matrices = [
        tensor.numel()
        for name, tensor in AutoModelForCausalLM.from_config(config).named_parameters()
        if tensor.dim() == 2 and "wpe" not in name
    ]
    assert Network(ModelSize.of(json.loads(config.to_json_string())), has_logits=True).parameters == sum(matrices)


def test_a_long_tail_is_gathered_and_fusion_is_quicker(plan):
    status, printed = plan(*H200, "--workers=8")
    fragment = YAML(typ="safe").load(printed.out)
    assert (status, sum(role["replicas"] for role in fragment["workers"].values())) == (0, 8)
    assert fragment["fusion"]["migration"]["ratio"] > 0
    recommended, unfused = (step_seconds(line) for line in printed.out.splitlines()[2:4])
    # No step can be quicker than reading 15 GB of weights for each of 2,048 tokens.
    assert 2048 * 15e9 / 4800e9 < recommended < unfused


def test_the_fragment_keeps_the_manifests_settings_and_is_no_slower(plan):
    gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    workers = {"trainer": {"replicas": 2} | gpu, "generation": {"replicas": 1, "maxBatchSize": 8} | gpu}
    settings = [f"workers={json.dumps(workers)}", "fusion={sharedScoring: false, migration: {mechanism: tokens}}"]
    status, printed = plan(*H200, "--set", *settings)
    fragment = YAML(typ="safe").load(printed.out)
    assert (status, fragment["workers"]["generation"]["maxBatchSize"]) == (0, 8)
    assert all(("resources" in role) == bool(role["replicas"]) for role in fragment["workers"].values())
    assert (fragment["fusion"]["sharedScoring"], fragment["fusion"]["migration"]["mechanism"]) == (False, "tokens")
    recommended, _, as_written = (step_seconds(line) for line in printed.out.splitlines()[2:5])
    assert recommended <= as_written


def test_models_too_large_for_a_device_are_split(plan, tmp_path):
    (tmp_path / "critic").mkdir()
    (tmp_path / "critic" / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 4}))
    settings = ["algorithm={name: ppo}", f"models.critic.path={tmp_path / 'critic'}", "training.optimizer=adamw"]
    settings.append("workers.trainer.resources={limits: {nvidia.com/gpu: 1, memory: 64Gi, cpu: 0.5}}")
    status, printed = plan("--device", "989", "80", "3350", "400", "--devices=16", "--set", *settings)
    workers = Workers.model_validate(YAML(typ="safe").load(printed.out)["workers"])
    trainer = workers.trainer
    assert (status, trainer.ranks + workers.generation.replicas + workers.reward.replicas) == (0, 16)
    assert trainer.is_in_step
    ranks = trainer.devices_per_replica
    assert ranks > 1
    assert trainer.resources.limits == {
        "nvidia.com/gpu": f"{ranks}",
        "memory": f"{64 * ranks}Gi",
        "cpu": f"{ranks // 2}",
    }
    assert trainer.devices_per_replica % max(trainer.actor_split.tensor, trainer.critic_split.tensor) == 0
    assert "does not fit" not in printed.out.splitlines()[2]
    assert "does not fit" in printed.out.splitlines()[4]


def test_what_the_manifest_rules_out_is_not_recommended(plan):
    settings = ["training.optimizer=adamw", "workers.trainer={backend: torch, fullySharded: false}"]
    _, printed = plan("--device", "989", "80", "3350", "900", "--devices=8", "--set", *settings)
    trainer = YAML(typ="safe").load(printed.out)["workers"]["trainer"]
    assert (trainer["fullySharded"], "tensorParallel" in trainer, trainer["pipelineParallel"] > 1) == (
        False,
        False,
        True,
    )


def test_tensor_parallelism_needs_a_quick_link(plan):
    def chosen(link):
        _, printed = plan("--device", "989", "70", "3350", link, "--devices=16", "--set=training.optimizer=adamw")
        return YAML(typ="safe").load(printed.out)["workers"]["trainer"]

    assert "tensorParallel" not in chosen("2")
    assert chosen("2")["pipelineParallel"] > 1
    assert chosen("900").get("pipelineParallel", 1) < chosen("2")["pipelineParallel"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*H200, "--set=training.optimizer=adamw"], "no layout fits: a worker has 141.0 GB, and needs 1"),
        ([*H200, "--workers=0"], "--workers: should be from 1 to 1024"),
        (["--device", "989", "nan", "3350", "0"], "--device: each figure should be a positive number"),
        (["--median-tokens=5"], "--median-tokens"),
        (["--from-run=absent"], "absent holds no step with a trace"),
        ([*H200, "--set=training.promptsPerStep=100000"], "plan simulates 32,768 at most"),
    ],
)
def test_refusals(plan, arguments, message):
    status, printed = plan(*arguments)
    assert status == 1
    assert message in printed.err
