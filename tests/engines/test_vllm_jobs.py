"""Whole jobs on vLLM, replayed through the plain implementation."""

import os
import shutil
import subprocess
from unittest import mock

import pytest
import torch

import plain
import running
import tiny
from fusing import total
from running import Job

SHAPE = {"head_dim": 32, "hidden_size": 64, "num_hidden_layers": 3}
LONG = {"sampling": {"maxNewTokens": 80}, "training": {"steps": 3, "promptsPerStep": 8, "miniBatches": 2}}


@pytest.fixture(autouse=True)
def _with_stand_ins():
    with mock.patch.dict(running.ENVIRONMENT, PYTHONPATH=os.environ["PYTHONPATH"], RLHFUSE_TEST_ON_GPU=""):
        yield


def assert_is_plain(job):
    oracle = plain.Trainer(job.spec)
    for line in job.metrics:
        assert line["logprob_gap"] < 1e-3
        assert line["loss"] == pytest.approx(oracle.step(line["step"], job.samples(line["step"]))[0], abs=1e-3)
    expected = {name: tensor for name, tensor in oracle.actor.state_dict().items() if name in job.weights}
    torch.testing.assert_close(job.weights, expected, atol=1e-4, rtol=0)


def test_ppo_with_two_vllm_workers_migration_and_fused_megatron_pipelines(tmp_path):
    workers = {
        "generation": {"replicas": 2, "engine": "vllm"},
        "trainer": {"replicas": 2, "backend": "megatron", "pipelineParallel": 2},
        "weightSync": "broadcast",
    }
    fusion = {"migration": {"ratio": 0.7, "mechanism": "kvCache"}}
    algorithm = {"name": "ppo", "groupSize": 2}
    job = Job(
        tmp_path / "job", tiny.save(tmp_path, **SHAPE), algorithm=algorithm, workers=workers, fusion=fusion, **LONG
    )
    assert_is_plain(job.run())
    assert (total(job, "migrated_kv_bytes") > 0, total(job, "migration_fallbacks")) == (True, 0)
    assert "Warning" not in job.printed


def test_vllm_shares_a_worker_with_the_trainer(tmp_path):
    job = Job(tmp_path / "job", tiny.save(tmp_path, **SHAPE), workers={"generation": {"engine": "vllm"}}, **LONG)
    assert_is_plain(job.run())


ON_GPUS = {
    "beside the trainer": (1, {}),
    "on two ranks": (2, {"trainer": {"replicas": 2, "pipelineParallel": 2, "backend": "megatron"}}),
    "tensor parallel": (3, {"generation": {"replicas": 1, "engine": "vllm", "tensorParallel": 2}}),
}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("gpus", "workers"), ON_GPUS.values(), ids=ON_GPUS)
def test_the_defaults_on_gpus(gpus, workers, tmp_path):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPU(s)")
    job = Job(tmp_path / "job", tiny.save(tmp_path, **SHAPE), algorithm={"name": "ppo"}, workers=workers, **LONG)
    for _ in range(2):  # the second finds the kernels that the first has compiled
        shutil.rmtree(job.output, ignore_errors=True)
        assert "with vLLM" in subprocess.check_output(job.command(), stderr=subprocess.STDOUT, text=True)
        assert max(line["logprob_gap_mean"] for line in job.metrics) < 0.03
