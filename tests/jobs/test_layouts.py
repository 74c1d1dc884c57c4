"""Where and when work happens never changes the samples or the weights."""

import os
import shutil
import signal

import pytest

import tiny
from running import Job, assert_same_run, race_margin

LAYOUTS = {
    "separate roles": {"workers": {"generation": {"replicas": 2, "maxBatchSize": 4}, "reward": {"replicas": 1}}},
    "two trainers": {"workers": {"trainer": {"replicas": 2}}, "fusion": {"interStage": False}},
}
# Called once a group. It waits after as many calls as the gate file says, so a test can stop a run at a known step.
GATED_REWARD = """
import pathlib, time
calls = 0
def vowels(completion_ids, **_):
    global calls
    calls += 1
    gate = pathlib.Path(__file__).with_name("gate")
    while gate.exists() and calls > int(gate.read_text()):
        time.sleep(0.05)
    return [sum(ids) % 5 for ids in completion_ids]
"""


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_several_workers_equal_one(algorithm, tmp_path, actor_path):
    judge = tiny.save_classifier(tmp_path / "judge", seed=3)
    common = {
        "algorithm": {"name": algorithm},
        "rewards": [{"type": "model", "path": judge}, {"type": "python", "function": "rewards.py:sometimes"}],
        "training": {"miniBatches": 3},
    }
    alone = Job(tmp_path / "alone", actor_path, **common).run()
    for name, layout in LAYOUTS.items():
        assert_same_run(alone, Job(tmp_path / name, actor_path, **common, **layout).run("training.microBatchTokens=9"))
    sample = alone.samples(2)[0]
    assert race_margin(alone, 2, sample, {"completion_ids": [-1]}) > 1e-4  # an ordinary draw is no excuse


def test_a_killed_run_resumes_to_the_unbroken_result(tmp_path, actor_path):
    training = {"steps": 12, "promptsPerStep": 2, "checkpointEvery": 2, "schedule": "cosine", "warmupSteps": 3}
    training |= {"optimizer": "adamw", "learningRate": 1e-3, "adamEpsilon": 1e-4}
    changes = {"code": GATED_REWARD, "algorithm": {"name": "ppo"}, "training": training}
    unbroken = Job(tmp_path / "unbroken", actor_path, **changes).run()
    job = Job(tmp_path / "broken", actor_path, **changes)
    gate = tmp_path / "broken" / "gate"

    gate.write_text("10")
    with job.running(until=job.has_step(5)) as (launcher, _):
        os.kill(launcher.pid, signal.SIGKILL)
    assert "differs in spec.training.seed" in job.refusal("training.seed=1")
    other = tiny.save(tmp_path / "other", seed=5)
    assert "differs in the weights of spec.models.reference" in job.refusal(f"models.reference.path={other}")
    gate.write_text("4")
    with job.running(until=(job.output / "checkpoints" / "000006").exists) as (launcher, _):
        os.kill(launcher.pid, signal.SIGINT)
        assert "resuming after step 4" in launcher.stdout.read()
    gate.unlink()
    moved = shutil.copytree(actor_path, tmp_path / "moved")
    job.run("workers.generation.replicas=1", f"models.actor.path={moved}")

    assert "resuming after step 6" in job.printed
    assert_same_run(unbroken, job)
    assert [folder.name for folder in (job.output / "checkpoints").iterdir()] == ["000012"]
