"""What a job's pods are given, in layouts that one node cannot show."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from rlhfuse_operator.children.pods import build_pods
from rlhfuse_operator.children.templates import for_main_container, main_container
from rlhfuse_operator.settings import Settings
from stored import stored_job

ROOT = Path(__file__).parents[2]
SETTINGS = Settings.model_validate(
    {"operatorNamespace": "system", "operatorLabels": {}, "cpuImage": "cpu", "cudaImage": "cuda"}
    | {"imagePullPolicy": "Never"}
    | yaml.safe_load((ROOT / "charts/rlhfuse/values.yaml").read_text())["jobs"]
)
SEPARATE = {"generation": {"replicas": 1}, "reward": {"replicas": 1}}


def pods(mode="ReadWriteOnce", **changes):
    claim = {"metadata": {"name": "claim"}, "spec": {"accessModes": [mode]}}
    return build_pods(stored_job(**changes), SETTINGS, claim, "job")


def having(found, text):
    return {member for member, pod in found.items() if text in json.dumps(pod["spec"])}


def test_a_claim_of_one_node_ties_only_the_pods_that_need_it():
    apart = pods(workers=SEPARATE)
    assert having(apart, "claimName") == {"coordinator", "trainer-0"}
    assert having(apart, "podAffinity") == {"coordinator"}
    together = pods(workers=SEPARATE, models={"actor": {"path": "/storage/model"}})
    assert having(together, "podAffinity") == set(together) - {"trainer-0"}
    shared = pods("ReadWriteMany", workers=SEPARATE)
    assert (having(shared, "claimName"), having(shared, "podAffinity")) == (set(shared), set())


@pytest.mark.parametrize(
    ("resources", "threads", "sharers"),
    [
        ({}, None, 3),
        ({"requests": {"cpu": 2}}, "requests.cpu", 1),
        ({"requests": {"cpu": 2}, "limits": {"cpu": 4}}, "limits.cpu", 1),
        ({"limits": {"nvidia.com/gpu": 1}}, None, 1),
    ],
)
def test_threads_follow_the_pods_cores(resources, threads, sharers):
    container = main_container(pods(workers=SEPARATE | {"trainer": {"resources": resources}})["trainer-0"])
    sources = [each["valueFrom"]["resourceFieldRef"] for each in container["env"] if each["name"] == "OMP_NUM_THREADS"]
    assert sources == [{"resource": threads}] * bool(threads)
    assert f"--local-count={sharers}" in container["command"]


def test_a_template_cannot_undo_what_the_operator_relies_on():
    template = for_main_container(volumeMounts=[{"name": "disk", "mountPath": "/dev/shm"}])
    template["spec"] |= {"restartPolicy": "Always", "volumes": [{"name": "disk", "hostPath": {"path": "/x"}}]}
    pod = pods(podTemplate=template | {"metadata": {"labels": {"rlhfuse.io/attempt": "9", "team": "a"}}})["trainer-0"]
    assert pod["spec"]["restartPolicy"] == "Never"
    assert {"rlhfuse.io/attempt": "1", "team": "a"}.items() <= pod["metadata"]["labels"].items()
    assert [each["name"] for each in main_container(pod)["volumeMounts"] if "shm" in each["mountPath"]] == [
        "rlhfuse-shm"
    ]


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "charts/rlhfuse/Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
