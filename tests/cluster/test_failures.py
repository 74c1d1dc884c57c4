"""Every way in which a job fails shows in `kubectl describe`, and leaves no pod running."""

import json
import os

import pytest

from kube import REGISTRY, Refused, eventually, get, kubectl, main_container

NOWHERE = {"spec": {"nodeSelector": {"no": "node"}}}
NO_DNS = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}


def trainer(**fields):
    return {"workers": {"trainer": fields}}


def failure(job, reason):
    status = job.reaches("Failed")
    condition = job.condition("Failed", status)
    assert (condition["status"], condition["reason"], condition["observedGeneration"]) == ("True", reason, 1)
    assert job.condition("Running", status)["status"] == "False"
    eventually(lambda: f"Warning {reason} " in job.described)
    job.assert_released()
    return condition["message"]


def test_a_bad_data_row_is_named_and_not_retried(new_job):
    job = new_job(rows=[{"prompt": "fine"}, {"prompt": 7}])
    kubectl("create", "configmap", f"{job.name}-files", f"--from-file={job.manifest.parent}")
    kubectl("apply", "-f", job.manifest)
    assert "/files/prompts.jsonl, line 2: the prompt should be text" in failure(job, "InvalidJob")
    assert job.status["restarts"] == 0
    assert "line 2" in kubectl("logs", job.status["coordinatorPod"])


def test_a_manifest_applied_without_its_files_says_how_to_send_them(new_job):
    job = new_job()
    kubectl("apply", "-f", job.manifest)
    message = failure(job, "InvalidJob")
    assert "cannot read /files/prompts.jsonl" in message
    assert "rlhfuse submit" in message
    with pytest.raises(Refused, match="holds no run"):
        job.fetch()


def test_failing_rewards_keep_the_workers_logs_and_show_no_secret(new_job):
    secret = os.urandom(12).hex()
    kubectl("create", "secret", "generic", "judge", f"--from-literal=JUDGE_API_KEY={secret}")
    code = "import os\ndef vowels(completions):\n    print('judging')\n    raise OSError(os.environ['JUDGE_API_KEY'])"
    job = new_job(code=code, podTemplate=main_container(envFrom=[{"secretRef": {"name": "judge"}}])).submit()
    assert "OSError: $JUDGE_API_KEY (/files/rewards.py, line 4)" in failure(job, "InvalidJob")
    logs = kubectl("logs", "-l", f"rlhfuse.io/job={job.name}", "--tail=-1")
    assert "judging" in logs
    assert secret not in logs + job.described + json.dumps(job.pods())


def test_exit_127_spends_the_retries(new_job):
    job = new_job(backoffLimit=1, **trainer(podTemplate=main_container(command=["sh", "-c", "pyhton"]))).submit()
    job.reaches("Restarting", restarts=1)
    message = failure(job, "BackoffLimitExceeded")
    assert "-2-trainer-0 exited with code 127: sh: 1: pyhton: not found" in message
    assert "-1-trainer-0 exited with code 127" in job.described
    eventually(lambda: {pod["metadata"]["labels"]["rlhfuse.io/attempt"] for pod in job.pods()} == {"2"})


def test_out_of_memory(new_job):
    job = new_job(backoffLimit=0, **trainer(resources={"limits": {"memory": "120Mi"}})).submit()
    message = failure(job, "BackoffLimitExceeded")
    assert "trainer-0 ran out of memory (OOMKilled); raise spec.workers.trainer.resources" in message


@pytest.mark.parametrize(
    ("changes", "reason", "cause"),
    [
        (trainer(podTemplate=main_container(image=f"{REGISTRY}/rlhfuse-cpu:none")), "ImagePullFailed", "cpu:none"),
        (trainer(resources={"requests": {"cpu": 9000}}), "Unschedulable", "trainer-0 is Unschedulable: 0/"),
        ({"hubToken": {"secretName": "absent"}}, "CreateContainerConfigError", 'secret "absent" not found'),
        ({"files": {"configMapName": "absent"}}, "FailedMount", 'configmap "absent" not found'),
        ({"storage": {"claimName": "absent"}}, "ClaimNotFound", "PersistentVolumeClaim absent does not exist"),
        ({"podTemplate": {"spec": {"hostNetwork": True}}}, "FailedCreate", "violates PodSecurity"),
        ({"podTemplate": NO_DNS}, "WorkerUnreachable", "the coordinator cannot reach"),
    ],
    ids=["image", "resources", "secret", "files", "claim", "security", "dns"],
)
def test_pods_that_cannot_start(new_job, changes, reason, cause):
    job = new_job(backoffLimit=0, **changes).submit()
    assert cause in job.condition("Running", job.reaches("Starting", reason=reason))["message"]
    job.patch(startupDeadlineSeconds=1)
    job.reaches("Failed")
    assert job.status["lastFailure"]["reason"] == "StartupDeadlineExceeded"
    assert cause in job.condition("Failed")["message"]
    assert job.condition("Failed")["observedGeneration"] == 2
    job.assert_released()


def test_a_misspelt_field_of_a_template_is_not_dropped(new_job):
    job = new_job(podTemplate={"spec": {"nodeSelecter": {"a": "b"}}}).submit()
    assert 'unknown field "spec.nodeSelecter"' in failure(job, "FailedCreate")


def test_what_the_schema_lets_through_is_named(new_job):
    job = new_job(coordinator={"resources": {"limits": {"cpu": True}}})
    kubectl("apply", "-f", job.manifest)
    assert "spec.coordinator.resources.limits.cpu: should be a Kubernetes quantity" in failure(job, "InvalidJob")


def test_the_active_deadline(new_job):
    job = new_job(activeDeadlineSeconds=3, podTemplate=NOWHERE).submit()
    assert failure(job, "DeadlineExceeded") == "not finished after 3 s"
    eventually(lambda: not job.pods())


def test_a_job_waits_for_quota(new_job):
    kubectl("create", "quota", "few", "--hard=pods=3")
    try:
        eventually(lambda: get("quota", "few")["status"].get("used", {}).get("pods") == "2")
        job = new_job(podTemplate=NOWHERE).submit()
        assert "exceeded quota" in job.condition("Running", job.reaches(reason="FailedCreate"))["message"]
    finally:
        kubectl("delete", "quota", "few")
    assert job.reaches(reason="Unschedulable")["restarts"] == 0
    assert len(job.pods()) == 2
