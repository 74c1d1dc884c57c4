import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from running import ENVIRONMENT, Job, spans_of

# Loaded by every worker.
PRETENDING = """
import sys
if "rlhfuse_services.worker" in sys.orig_argv:
    import pretend_gpu, pytest, torch
    pretend_gpu.install(pytest.MonkeyPatch())
    pretend_gpu.Device.pick = classmethod(lambda cls, *_: cls(torch.device("cpu"), torch.bfloat16))
"""


@pytest.mark.parametrize("gpu_name", ["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_job_runs_on_a_gpu(gpu_name, actor_path, tmp_path, monkeypatch):
    if gpu_name == "pretend":
        (tmp_path / "sitecustomize.py").write_text(PRETENDING)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[1]}", prepend=os.pathsep)
    reward = {"type": "model", "path": tiny.save_classifier(tmp_path / "reward")}
    job = Job(
        tmp_path / "job",
        actor_path,
        algorithm={"name": "ppo", "klCoefficient": 0.05},
        rewards=[reward],
        sampling={"maxNewTokens": 40},
        workers={"generation": {"engine": "torch"}},
    )
    result = subprocess.run(job.command(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert min(span["args"]["calls"] for span in spans_of(job, 1, "decode")) > 1  # in bursts, so on the GPU
    for line in job.metrics:
        assert (line["updates"], line["failed_rewards"]) == (1, 0)
        assert line["logprob_gap"] < 0.3
    assert job.metrics[0]["kl"] < 0.01 < job.metrics[-1]["grad_norm"]


def test_the_gpu_benchmark_gives_every_side_the_same_load():
    script = Path(__file__).parents[2] / "benchmarks" / "on_gpu.py"
    result = subprocess.run([sys.executable, script, "--shapes=tiny"], env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ours, *others = map(int, re.search("completion tokens a step(.*)", result.stdout)[1].split())
    assert others
    assert [ours, *others] == pytest.approx([32 * 12] * (1 + len(others)), rel=0.3)
