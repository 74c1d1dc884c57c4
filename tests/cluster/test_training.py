"""Jobs that train in real pods, and the ways in which their files reach them."""

import json
import os
import subprocess
import sys

import pytest

import kube
import tiny
from kube import Refused, eventually, get, kubectl, main_container, on_claim
from running import PROMPTS, REWARDS, Job, assert_same_run

SEPARATE = {"generation": {"replicas": 2}, "reward": {"replicas": 1}}


def test_separate_pods_train_the_model_of_a_local_run(new_job, tmp_path, actor_path):
    job = new_job(workers=SEPARATE).submit()
    kubectl("wait", "--for=condition=Complete", f"rlhfjob/{job.name}", "--timeout=4m")

    assert_same_run(Job(tmp_path / "local", actor_path, workers=SEPARATE).run(), job.fetch())
    assert not (job.output / "checkpoints").exists()
    status = job.status
    assert (status["step"], status["restarts"]) == (3, 0)
    assert status["reward"] == pytest.approx(job.metrics[-1]["reward_mean"], rel=1e-3)
    header, row = (line.split() for line in kubectl("get", "rlhf", job.name).splitlines())
    assert header == ["NAME", "PHASE", "STEP", "OF", "REWARD", "RESTARTS", "AGE"]
    assert row[1:6] == ["Complete", "3", "3", str(status["reward"]), "0"]
    eventually(lambda: [pod["metadata"]["name"] for pod in job.pods()] == [status["coordinatorPod"]])
    assert "loading models on 4 worker(s)" in kubectl("logs", status["coordinatorPod"])
    with pytest.raises(Refused, match="is not an empty folder"):
        job.fetch()

    job.delete()
    eventually(lambda: not get("pods,services,secrets,networkpolicies", "-l", f"rlhfuse.io/job={job.name}"))
    eventually(lambda: job.name not in kubectl("get", "configmaps"))
    assert job.submit().reaches("Failed")["restarts"] == 0
    assert "holds the finished run" in job.described
    assert "choose another spec.storage.path" in job.described
    assert "model.safetensors" in on_claim("ls", f"/storage/{job.name}/model")


def test_two_trainer_pods_with_a_critic(new_job, tmp_path, actor_path):
    kubectl("cp", judge := tiny.save_classifier(tmp_path / "judge", seed=3), "shell:/storage/models/judge")
    on_claim("tee", "/storage/prompts.jsonl", given="".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))
    workers = {"trainer": {"replicas": 2}, "reward": {"replicas": 1}}
    job = new_job(
        name="2." + "x" * 61,  # no Service may be named so
        algorithm={"name": "ppo"},
        data={"path": "/storage/prompts.jsonl"},
        rewards=[{"type": "model", "path": "/storage/models/judge"}],
        storage={"claimName": "shared", "path": "deep/$(HOME) x"},
        workers=workers,
    ).submit()
    local = Job(tmp_path / "local", actor_path, algorithm={"name": "ppo"}, rewards=[{"type": "model", "path": judge}])
    job.reaches("Complete")
    assert_same_run(local.run(), job.fetch("--checkpoints"))
    assert (job.output / "checkpoints" / "000003" / "position.json").exists()


def test_kubectl_apply_takes_the_local_manifest_and_the_default_claim_outlives_it(new_job, actor_path):
    job = new_job(actor="./", storage={}, ttlSecondsAfterFinished=5, training={"maxGradNorm": None})
    folder = job.manifest.parent
    kubectl("create", "configmap", f"{job.name}-files", f"--from-file={actor_path}", f"--from-file={folder}")
    kubectl("apply", "-f", job.manifest)
    job.reaches("Starting")
    assert '"maxGradNorm":null' in job.pod("coordinator")["metadata"]["annotations"]["rlhfuse.io/manifest"]
    assert job.reaches("Complete")["output"]["claimName"] == f"{job.name}-run"

    eventually(lambda: not get("rlhfjobs") and not job.pods())
    claim = get("pvc", f"{job.name}-run")
    assert claim["status"]["phase"] == "Bound"
    assert not claim["metadata"].keys() & {"ownerReferences", "deletionTimestamp"}
    with pytest.raises(Refused, match=f"add --claim {job.name}-run --image"):
        job.fetch()
    assert job.fetch("--claim", f"{job.name}-run", "--image", kube.IMAGE).weights


def test_a_dry_run_can_be_applied_and_submit_wins_over_a_patch(new_job):
    job = new_job(rows=[{"prompt": "x" * 1000}] * 500, podTemplate={"spec": {"nodeSelector": {"no": "yes"}}})
    kubectl("apply", "--server-side", "-f-", given=kube.rlhfuse("submit", job.manifest, "--dry-run"))
    job.reaches("Starting")
    job.patch(suspend=True)
    job.reaches("Suspended")
    job.submit("--set=suspend=false").reaches("Starting")


def test_submit_says_when_no_operator_answers(new_job):
    command = [sys.executable, "-m", "rlhfuse", "submit", new_job(suspend=True).manifest, "-n", kube.NAMESPACE]
    with kube.operator_down():
        assert b"No operator has" in subprocess.run(command, env=kube.ENVIRONMENT, capture_output=True).stderr
    again = subprocess.run(command, env=kube.ENVIRONMENT, capture_output=True)
    assert (again.returncode, again.stderr) == (0, b"")


def test_a_private_model_and_data_from_the_hub(new_job, actor_path, serve_hub):
    token = f"hf_{os.urandom(12).hex()}"
    kubectl("create", "secret", "generic", "hub", f"--from-literal=token={token}")
    job = new_job(
        actor="org/actor", data={"path": "hf://datasets/org/rows/prompts.jsonl"}, hubToken={"secretName": "hub"}
    )
    folder = job.manifest.parent
    (folder / "words").mkdir()
    (folder / "words" / "counting.py").write_text(REWARDS)
    (folder / "words" / "__init__.py").touch()
    (folder / "rewards.py").write_text("from words.counting import vowels\nassert open('list.txt').read() == 'aeiou'")
    (folder / "list.txt").write_text("aeiou")

    with serve_hub({"org/actor": actor_path, "datasets/org/rows": folder}, token) as endpoint:
        template = main_container(env=[{"name": "HF_ENDPOINT", "value": endpoint}])
        job.submit(f"--set=podTemplate={json.dumps(template)}", "--include", folder / "list.txt")
        status = job.reaches("Complete")
    assert token not in job.described + kubectl("logs", status["coordinatorPod"])
    assert endpoint not in (job.fetch().output / "run.json").read_text()  # a template may hold a secret


def test_an_edit_that_would_change_a_running_jobs_files_is_refused(new_job):
    job = new_job(podTemplate={"spec": {"nodeSelector": {"no": "node"}}}).submit()
    job.reaches("Starting")
    assert "already submitted" in kube.rlhfuse("submit", job.manifest)
    (job.manifest.parent / "rewards.py").write_text(REWARDS + "# changed")
    with pytest.raises(Refused, match=r"spec\.files: .*can change only while the job is Suspended"):
        job.submit()
    assert kubectl("get", "configmaps").count(job.name) == 1
