"""What the scheduler and a queue are told."""

import json
import os

import pytest

from kube import REGISTRY, TAG, eventually, get, kubectl, main_container

GPU = "nvidia.com/gpu"


@pytest.mark.skipif("RLHFUSE_TEST_OWN_CLUSTER" not in os.environ, reason="it changes the node's status")
def test_a_gpu_is_freed_for_the_next_job(new_job):
    def offer(count):
        patch = json.dumps({"status": {"capacity": {GPU: count}, "allocatable": {GPU: count}}})
        kubectl("patch", "node", "node1", "--subresource=status", "--type=merge", "-p", patch)

    offer("1")  # a number in the node's status, with no device behind it
    try:
        on_gpu = {"resources": {"limits": {GPU: 1}}}
        cpu_image = main_container(image=f"{REGISTRY}/rlhfuse-cpu:{TAG}")
        unusable = new_job("c", workers={"trainer": on_gpu | {"podTemplate": cpu_image}}, backoffLimit=0).submit()
        unusable.reaches("Failed")
        assert "was given a GPU, and torch cannot use it" in unusable.described

        cpu_image["spec"]["containers"][0]["env"] = [{"name": "RLHFUSE_NEEDS_GPU", "value": ""}]
        first = new_job("a", workers={"trainer": on_gpu | {"podTemplate": cpu_image}}, training={"steps": 100_000})
        first.submit().reaches("Running")
        second = new_job("b", workers={"trainer": on_gpu}).submit()
        assert f"Insufficient {GPU}" in second.condition("Running", second.reaches(reason="Unschedulable"))["message"]
        images = {
            member: second.pod(member)["spec"]["containers"][0]["image"] for member in ("trainer-0", "coordinator")
        }
        assert images == {"trainer-0": f"{REGISTRY}/rlhfuse-cuda:{TAG}", "coordinator": f"{REGISTRY}/rlhfuse-cpu:{TAG}"}

        first.patch(activeDeadlineSeconds=1)
        eventually(lambda: second.pod("trainer-0")["spec"].get("nodeName"))
        assert first.pod("trainer-0")["status"]["phase"] == "Failed"
    finally:
        offer(None)


def test_time_in_a_queue_counts_for_no_deadline(new_job):
    """Kueue's webhook puts this gate on a group's pods, and its controller lifts it. Here the test does both."""
    gate = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}], "schedulerName": "gang"}
    labels = {"kueue.x-k8s.io/queue-name": "team"}
    job = new_job(labels=labels, podTemplate={"spec": gate}, startupDeadlineSeconds=1, backoffLimit=0).submit()
    assert "startTime" not in job.reaches("Queued")
    for pod in job.pods():
        group = {"kueue.x-k8s.io/pod-group-name": f"{job.status['secretName']}-1"}
        assert (labels | group).items() <= pod["metadata"]["labels"].items()
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/retriable-in-group"] == "false"
        assert pod["spec"]["schedulerName"] == "gang"

    clock = new_job("-clock", podTemplate={"spec": {"schedulerName": "gang"}}, activeDeadlineSeconds=3).submit()
    clock.reaches("Failed")
    job.patch(ttlSecondsAfterFinished=900)
    assert job.reaches(observedGeneration=2)["phase"] == "Queued"
    for pod in job.pods():
        kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", '{"spec": {"schedulingGates": null}}')
    assert job.reaches("Failed")["lastFailure"]["reason"] == "StartupDeadlineExceeded"


def test_a_template_reaches_its_pods_with_one_shared_memory(new_job):
    theirs = main_container(volumeMounts=[{"name": "shm", "mountPath": "/dev/shm/"}], env=[{"name": "A", "value": "2"}])
    theirs["spec"] |= {"volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}], "tolerations": [{"key": "gpu"}]}
    everyone = main_container(env=[{"name": "A", "value": "1"}, {"name": "B", "value": "1"}])
    everyone["spec"]["nodeSelector"] = {"no": "node"}
    trainer = {"podTemplate": theirs, "resources": {"limits": {"cpu": 1.5}}}
    job = new_job(podTemplate=everyone, workers={"trainer": trainer, "generation": {"replicas": 1}}).submit()
    job.reaches("Starting")

    for member, size, first in [("trainer-0", {"sizeLimit": "1Gi"}, "2"), ("generation-0", {}, "1")]:
        spec = job.pod(member)["spec"]
        (container,) = spec["containers"]
        (mount,) = (each for each in container["volumeMounts"] if each["mountPath"].startswith("/dev/shm"))
        assert {"name": mount["name"], "emptyDir": {"medium": "Memory"} | size} in spec["volumes"]
        assert [each["value"] for each in container["env"] if each["name"] in "AB"] == [first, "1"]
    assert job.pod("trainer-0")["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1500m"}
    assert "gpu" in [each["key"] for each in job.pod("coordinator")["spec"]["tolerations"]]
    assert {pod["metadata"]["ownerReferences"][0]["name"] for pod in job.pods()} == {job.name}
    assert get("service", job.status["secretName"])["spec"]["clusterIP"] == "None"
