"""How a run ends when something is wrong."""

import ipaddress
import os
import signal
import subprocess

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tiny
from rlhfuse_proto.v1 import trainer_pb2, trainer_pb2_grpc
from running import ENVIRONMENT, Job, assert_all_end

ENDLESS = "training.steps=1000000"
STARTS_A_CHILD = """
import subprocess
subprocess.Popen(["sleep", "600"])
def vowels(completions):
    return [len(text) for text in completions]
"""


def workers_among(processes):
    return [process for process in processes if "rlhfuse_services.worker" in process.cmdline()]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_process_outlives_the_launcher(number, status, tmp_path, actor_path):
    job = Job(tmp_path, actor_path, code=STARTS_A_CHILD)
    with job.running(ENDLESS, until=job.has_step(1)) as (launcher, descendants):
        assert "sleep" in [process.name() for process in descendants]
        os.kill(launcher.pid, number)
        assert launcher.wait() == status
        assert_all_end(descendants)
        assert "Traceback" not in launcher.stdout.read()


def test_a_running_job_is_private_and_names_a_dead_worker(tmp_path, actor_path):
    job = Job(tmp_path, actor_path, workers={"trainer": {"replicas": 2}})
    with job.running(ENDLESS, until=job.has_step(1)) as (launcher, descendants):
        sockets = [connection for process in descendants for connection in process.net_connections()]
        hosts = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
        assert len(hosts) >= 3
        assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)

        (coordinator,) = (process for process in descendants if "--workers" in process.cmdline())
        with grpc.insecure_channel(coordinator.cmdline()[-1], [("grpc.enable_http_proxy", 0)]) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            assert health.status == health.SERVING
            with pytest.raises(grpc.RpcError) as refusal:
                trainer_pb2_grpc.TrainerStub(channel).Export(trainer_pb2.Folder(path=str(tmp_path / "x")), timeout=30)
            assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
        assert "in use by a run that is still going" in job.refusal(ENDLESS)

        next(w for w in workers_among(descendants) if w.cmdline()[-3] == "1").kill()
        assert launcher.wait() == 1
        assert_all_end(descendants)
        assert "trainer-1 was killed by SIGKILL" in launcher.stdout.read()


def test_a_frozen_worker_is_named(tmp_path, actor_path):
    job = Job(tmp_path, actor_path, workers={"healthDeadlineSeconds": 10})
    with job.running(ENDLESS, until=job.has_step(1)) as (launcher, descendants):
        workers_among(descendants)[0].suspend()
        assert launcher.wait() == 1
        assert_all_end(descendants)
        assert "trainer-0 did not answer within spec.workers.healthDeadlineSeconds" in launcher.stdout.read()


def test_a_failed_start_frees_the_folder_and_a_finished_run_keeps_it(tmp_path, actor_path):
    job = Job(tmp_path, actor_path)
    assert "has no function 'vowel'; did you mean 'vowels'?" in job.refusal("rewards.0.function=rewards.py:vowel")
    assert "step 3/3  reward" in job.run().printed
    before = {file: file.read_bytes() for file in job.output.rglob("*") if file.is_file()}

    assert "holds the finished run of 'test'" in job.refusal()
    assert "holds the finished run of 'test'" in job.refusal("training.steps=5")
    assert {file: file.read_bytes() for file in job.output.rglob("*") if file.is_file()} == before
    assert len({file.stat().st_mode for file in (job.output / "model").iterdir()}) == 1
    (job.output / "model").rename(tmp_path / "served")
    assert "holds the finished run of 'test'" in job.refusal()


def test_a_folder_of_other_files_is_left_alone(tmp_path, actor_path):
    job = Job(tmp_path, actor_path)
    job.output.mkdir()
    (job.output / "metrics.jsonl").write_text("mine")
    assert "is not empty, and holds no rlhfuse run" in job.refusal()
    assert [(file.name, file.read_text()) for file in job.output.iterdir()] == [("metrics.jsonl", "mine")]


def test_rewards_that_keep_failing_fail_the_job(tmp_path, actor_path):
    job = Job(tmp_path, actor_path, code="def vowels(completions):\n    return {}['key']\n")
    job.refusal("training.steps=4", "training.checkpointEvery=1")
    message = job.refusal("training.steps=4")  # resuming is no way round it
    assert "most rewards have failed for 3 step(s) running; spec.rewards[0] (vowels): KeyError: 'key'" in message
    assert "rewards.py, line 2" in message
    assert [(line["reward_mean"], line["skipped_updates"]) for line in job.metrics] == [(None, 1)] * 3
    assert not (job.output / "model").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.learningRate=1e30", "training.steps=9"], "lower spec.training.learningRate"),
        (["algorithm.dynamicSampling.maxRounds=1", "sampling.topK=1"], "every update of the run was skipped"),
    ],
)
def test_a_run_that_cannot_learn_writes_no_model(overrides, message, tmp_path, actor_path):
    job = Job(tmp_path, actor_path)
    assert message in job.refusal(*overrides)
    assert not (job.output / "model").exists()


def test_training_outlives_the_reader_of_its_log(tmp_path, actor_path):
    job = Job(tmp_path, actor_path)
    with subprocess.Popen(job.command(), stdout=subprocess.PIPE) as launcher:
        launcher.stdout.close()
    assert (launcher.returncode, len(job.metrics)) == (0, 3)


def test_a_row_that_the_chat_template_refuses_is_named_before_training(tmp_path, actor_path):
    rows = [{"prompt": "fine"}] * 8 + [{"prompt": [{"role": "robot", "content": "beep"}]}]
    job = Job(tmp_path, actor_path, rows, data={"shuffle": False})
    assert "prompts.jsonl, line 9: no robots" in job.refusal()
    assert not (job.output / "metrics.jsonl").exists()


def test_a_reference_with_another_tokenizer_is_refused(tmp_path, actor_path):
    other = tiny.save(tmp_path / "other", tokenizer=tiny.tokenizer(tiny.PIECES[::-1]))
    message = Job(tmp_path, actor_path, models={"reference": {"path": other}}).refusal()
    assert "spec.models.reference.path" in message
    assert "its tokenizer is not the actor's" in message


WRONG_SAMPLER = """
import sys
if "rlhfuse_services.worker" in sys.orig_argv:
    from rlhfuse_services.generation.batch import Decoding
    append = Decoding.append
    Decoding.append = lambda self, token, logprob: append(self, token, logprob - 2)
"""


def test_a_sampler_that_disagrees_with_the_trainer_fails_the_run(tmp_path, actor_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WRONG_SAMPLER)
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(tmp_path))
    job = Job(tmp_path / "job", actor_path, training={"steps": 5})
    assert "differ from the trainer's by 2 on average, so it runs another model" in job.refusal()
    assert len(job.metrics) == 3
