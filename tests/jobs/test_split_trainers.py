"""Jobs whose trainers hold parts of the models."""

import os
import signal

import pytest

import tiny
from running import REWARDS, Job, assert_all_end, assert_same_run, spans_of

STAGES = {"replicas": 2, "pipelineParallel": 2}
GATE = """
import pathlib, time
ungated, here = vowels, pathlib.Path(__file__).parent
def vowels(completions, **_):
    while (here / "gate").exists() and (here / "run" / "samples" / "000001.jsonl").exists():
        time.sleep(0.05)
    return ungated(completions)
"""


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    critic = tiny.save_classifier(tmp_path_factory.mktemp("critic"), num_hidden_layers=3, hidden_size=24)
    training = {"miniBatches": 2, "promptsPerStep": 8, "microBatchTokens": 16, "checkpointEvery": 1}
    training |= {"optimizer": "adamw", "learningRate": 1e-3, "adamEpsilon": 1e-4}
    return {"algorithm": {"name": "ppo"}, "models": {"critic": {"path": critic}}, "training": training}


@pytest.fixture(scope="module")
def alone(ppo, tmp_path_factory, actor_path):
    return Job(tmp_path_factory.mktemp("alone"), actor_path, **ppo).run()


def tasks_of(job, worker):
    return [
        span["name"]
        for span in spans_of(job, 3)
        if span["worker"] == worker and span["name"].startswith(("actor", "critic"))
    ]


def test_fused_pipelines_equal_one_worker(ppo, alone, tmp_path, actor_path):
    job = Job(tmp_path, actor_path, **ppo, workers={"trainer": {"devicesPerReplica": 2, "pipelineParallel": 2}}).run()
    assert_same_run(alone, job)
    for name in ("value_loss", "grad_norm", "critic_grad_norm", "clip_share"):
        assert [line[name] for line in job.metrics] == pytest.approx([line[name] for line in alone.metrics], abs=1e-3)
    first, second = tasks_of(job, "trainer-0.0"), tasks_of(job, "trainer-0.1")
    assert (first[0], second[0]) == ("actor forward", "critic forward")
    assert ("critic loss" in first, "actor loss" in first, "actor weight gradient" in first) == (True, False, True)
    assert job.metrics[0]["predicted_training_seconds"] is None
    assert job.metrics[2]["predicted_training_seconds"] > 0


def test_serial_pipelines_feed_dedicated_workers(ppo, alone, tmp_path, actor_path):
    workers = {"trainer": STAGES, "generation": {"replicas": 1}, "reward": {"replicas": 1}, "weightSync": "broadcast"}
    job = Job(tmp_path, actor_path, **ppo, workers=workers, fusion={"intraStage": False}).run()
    assert_same_run(alone, job)
    tasks = tasks_of(job, "trainer-0")
    assert tasks[:4] == ["actor forward", "actor forward", "actor backward", "actor forward"]


def test_a_lost_stage_ends_the_run_and_another_layout_resumes_it(ppo, alone, tmp_path, actor_path):
    code = REWARDS + GATE
    job = Job(tmp_path, actor_path, code=code, **ppo, workers={"trainer": STAGES})
    (tmp_path / "gate").touch()
    with job.running(until=(job.output / "checkpoints" / "000001").exists) as (launcher, children):
        (second,) = [child for child in children if "--local-index 1" in " ".join(child.cmdline())]
        os.kill(second.pid, signal.SIGKILL)
        assert "trainer-1" in launcher.stdout.read()
        assert_all_end(children)
    (tmp_path / "gate").unlink()
    job.run("workers.trainer.pipelineParallel=1", "workers.trainer.fullySharded=true", "workers.weightSync=grpc")
    assert "resuming after step 1" in job.printed
    assert_same_run(alone, job)


def test_one_model_runs_with_split_backward_passes(tmp_path, actor_path):
    common = {"algorithm": {"klCoefficient": 0}, "training": {"microBatchTokens": 16}}
    job = Job(tmp_path / "stages", actor_path, **common, workers={"trainer": STAGES}).run()
    assert_same_run(Job(tmp_path / "alone", actor_path, **common).run(), job)
    assert {"actor input gradient", "actor weight gradient"} < set(tasks_of(job, "trainer-1"))
