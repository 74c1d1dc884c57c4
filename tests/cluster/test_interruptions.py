"""Suspension, lost pods and an absent operator."""

import json

import kube
from kube import NAMESPACE, eventually, get, kubectl, on_claim, operator_down
from running import Job, assert_same_run

TRAINING = {"steps": 12, "promptsPerStep": 2, "checkpointEvery": 2, "optimizer": "adamw", "learningRate": 1e-3}
TRAINING |= {"schedule": "cosine", "adamEpsilon": 1e-4}
# Holds a run in pods once it has as many steps as the gate file says.
GATED_REWARD = """
import pathlib, time
gate, metrics = pathlib.Path("/storage/gate"), pathlib.Path("/storage/{name}/metrics.jsonl")
def vowels(completion_ids, **_):
    while metrics.exists() and metrics.read_text().count("\\n") >= int(gate.read_text() or 0):
        time.sleep(0.1)
    return [sum(ids) % 5 for ids in completion_ids]
"""


def gated(new_job, name, steps, **changes):
    hold_after(steps)
    return new_job(name=name, code=GATED_REWARD.format(name=name), training=TRAINING, **changes).submit()


def hold_after(steps):
    on_claim("tee", "/storage/gate", given=str(steps))


def test_a_job_that_is_stopped_in_every_way_ends_as_an_unbroken_one(new_job, tmp_path, actor_path):
    job = gated(new_job, "broken", 3, suspend=True, backoffLimit=1)
    assert "startTime" not in job.reaches("Suspended")
    assert not job.pods()

    job.patch(suspend=False)
    job.reaches("Running", step=3)
    job.patch(suspend=True)
    assert job.reaches("Suspended")["step"] == 3
    eventually(lambda: not job.pods())

    hold_after(5)
    job.patch(suspend=False, workers={"generation": {"replicas": 1}})
    assert job.reaches("Running", step=5)["restarts"] == 0
    assert "resuming after step 2" in kubectl("logs", job.status["coordinatorPod"])
    assert job.condition("Suspended")["status"] == "False"

    evicted = job.pod("generation-0")["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
    kubectl("create", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{evicted}/eviction", "-f", "-", given=eviction)
    assert job.reaches(attempt=3)["lastFailure"]["reason"] == "Preempted"
    hold_after(7)
    assert job.reaches("Running", step=7)["restarts"] == 0

    kubectl("delete", "pod", coordinator := job.status["coordinatorPod"])
    assert job.reaches(restarts=1)["lastFailure"]["message"] == f"pod {coordinator} was deleted"
    hold_after(99)
    job.reaches("Complete")
    unbroken = Job(tmp_path / "unbroken", actor_path, code=GATED_REWARD, training=TRAINING).run()
    assert_same_run(unbroken, job.fetch())


def test_a_deleted_coordinator_with_no_retry_left(new_job):
    job = gated(new_job, "no-retry", 1, backoffLimit=0)
    coordinator = job.reaches("Running", step=1)["coordinatorPod"]
    kubectl("delete", "pod", coordinator, "--force", "--grace-period=0")
    job.reaches("Failed")
    assert job.condition("Failed")["message"] == f"PodDeleted: pod {coordinator} was deleted"
    job.assert_released()


def test_a_killed_worker_is_named(new_job):
    job = gated(new_job, "killed", 1, backoffLimit=0)
    job.reaches("Running", step=1)
    worker = job.pod("trainer-0")["metadata"]["name"]
    kubectl("exec", worker, "--", "sh", "-c", "(sleep 1; kill -9 -1) >/dev/null 2>&1 &")
    job.reaches("Failed")
    assert f"pod {worker} was killed by SIGKILL" in job.condition("Failed")["message"]


def test_a_job_goes_on_without_the_operator(new_job):
    job = gated(new_job, "alone", 1)
    job.reaches("Running", step=1)
    before = {pod["metadata"]["uid"] for pod in job.pods()}
    with operator_down():
        hold_after(3)
    job.reaches("Running", step=3)
    assert {pod["metadata"]["uid"] for pod in job.pods()} == before

    # It finishes unseen, and the pod that could say so is lost.
    with operator_down():
        hold_after(99)
        eventually(lambda: job.pod("coordinator")["status"]["phase"] == "Succeeded")
        kubectl("delete", "pod", job.status["coordinatorPod"])
    assert job.reaches("Complete")["step"] == 12


def test_a_job_of_the_same_name_waits_for_the_old_pods_and_resumes(new_job):
    job = gated(new_job, "again", 3)
    job.reaches("Running", step=3)
    kubectl("delete", "rlhfjob", job.name, "--cascade=orphan")
    job.submit().reaches("Pending", reason="WaitingForOldPods")
    hold_after(3)
    kubectl(
        "delete",
        "pods",
        "-l",
        f"rlhfuse.io/job={job.name},rlhfuse.io/job-uid!={get('rlhf', job.name)['metadata']['uid']}",
    )
    hold_after(99)
    assert "resuming after step 2" in kubectl("logs", job.reaches("Complete")["coordinatorPod"])


def test_nothing_hangs_without_the_operator_or_the_chart(new_job):
    nowhere = {"spec": {"nodeSelector": {"no": "node"}}}
    first, second = (new_job(suffix, podTemplate=nowhere).submit() for suffix in "ab")
    for job in (first, second):
        job.reaches(reason="Unschedulable")
    assert "kopf" not in json.dumps(get("rlhfjobs,pods", "-l", "app.kubernetes.io/component!=operator"))
    with operator_down():
        kubectl("delete", "rlhfjob", first.name, "--cascade=foreground", "--timeout=60s")
        assert not first.pods()

    kube.run("helm", "uninstall", "rlhfuse", "-n", NAMESPACE, "--wait")
    try:
        assert second.status["phase"] == "Starting"
        kubectl("delete", "rlhfjob", second.name, "--timeout=60s")
        eventually(lambda: not second.pods())
    finally:
        kube.install_chart()
