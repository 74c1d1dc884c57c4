"""Reaches the test cluster as a user would: with kubectl, helm and rlhfuse."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from running import Job

ROOT = Path(__file__).parents[2]
NAMESPACE, CRD = "rlhfuse-test", "crd/rlhfjobs.rlhfuse.io"
REGISTRY, TAG = os.environ.get("RLHFUSE_TEST_REGISTRY"), os.environ.get("RLHFUSE_TEST_TAG")
IMAGE = f"{REGISTRY}/rlhfuse-cpu:{TAG}"
ENVIRONMENT = os.environ | {"KUBECONFIG": os.environ.get("RLHFUSE_TEST_KUBECONFIG", os.devnull)}
ACTOR = "/storage/models/actor"


class Refused(Exception):
    pass


def run(*command, given=None, **options):
    text = given if isinstance(given, str) else json.dumps(given)
    result = subprocess.run(command, input=text, env=ENVIRONMENT, capture_output=True, text=True, **options)
    if result.returncode:
        raise Refused(result.stderr + result.stdout)
    return result.stdout


def kubectl(*arguments, given=None, namespace=NAMESPACE):
    return run("kubectl", "--namespace", namespace, *arguments, given=given)


def get(*arguments, **options):
    answer = json.loads(kubectl("get", *arguments, "-o", "json", **options))
    return answer.get("items", answer)


def rlhfuse(*arguments):
    return run(sys.executable, "-m", "rlhfuse", *map(str, arguments), "--namespace", NAMESPACE)


def install_chart(*settings, chart=ROOT / "charts" / "rlhfuse"):
    values = [f"image.registry={REGISTRY}", f"image.tag={TAG}", "scope=namespace", *settings]
    options = [f"--set={value}" for value in values]
    run(
        "helm",
        "upgrade",
        "--install",
        "rlhfuse",
        str(chart),
        "-n",
        NAMESPACE,
        "--wait",
        "--timeout=2m",
        "--reset-values",
        *options,
    )


def remove_all():
    kubectl("delete", "namespace", NAMESPACE, "--ignore-not-found")
    kubectl("delete", CRD, "--ignore-not-found")


def eventually(read, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := read()):
        assert time.monotonic() < deadline, kubectl("describe", "rlhfjobs") + kubectl("get", "pods")
        time.sleep(0.5)
    return value


@contextmanager
def operator_down():
    kubectl("scale", "deployment/rlhfuse-operator", "--replicas=0")
    eventually(lambda: not get("pods", "-l", "app.kubernetes.io/component=operator"))
    try:
        yield
    finally:
        kubectl("scale", "deployment/rlhfuse-operator", "--replicas=1")
        kubectl("rollout", "status", "deployment/rlhfuse-operator")


def on_claim(*command, given=None):
    """Runs a command in a pod that belongs to no job, and has the shared claim at /storage."""
    return kubectl("exec", "-i", "shell", "--", *command, given=given)


def main_container(**fields):
    return {"spec": {"containers": [{"name": "rlhfuse", **fields}]}}


class ClusterJob(Job):
    """The manifest and files of a local job, on the shared claim."""

    def __init__(self, folder, name, actor=ACTOR, labels=None, **changes):
        super().__init__(folder, actor, **{"storage": {"claimName": "shared"}} | changes)
        self.name = name
        document = json.loads(self.manifest.read_text())
        self.manifest.write_text(json.dumps(document | {"metadata": {"name": name, "labels": labels or {}}}))

    def submit(self, *arguments):
        rlhfuse("submit", self.manifest, *arguments)
        return self

    def fetch(self, *arguments):
        rlhfuse("fetch", self.name, "--output", self.output, *arguments)
        return self

    def patch(self, **spec):
        kubectl("patch", "rlhfjob", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def delete(self):
        kubectl("delete", "rlhfjob", self.name)

    @property
    def status(self):
        return get("rlhfjob", self.name).get("status", {})

    def reaches(self, phase=None, step=0, reason=None, **fields):
        def matching():
            status = self.status
            wanted = fields | ({"phase": phase} if phase else {})
            matches = wanted.items() <= status.items() and status.get("step", -1) >= step
            if matches and reason in (None, self.condition("Running", status)["reason"]):
                return status
            assert status.get("phase") not in ("Complete", "Failed"), self.described
            return None

        return eventually(matching)

    def condition(self, kind, status=None):
        return next(each for each in (status or self.status)["conditions"] if each["type"] == kind)

    @property
    def described(self):
        return " ".join(kubectl("describe", "rlhfjob", self.name).split())

    def pods(self, **labels):
        selector = ",".join(f"rlhfuse.io/{name}={value}" for name, value in ({"job": self.name} | labels).items())
        return get("pods", "-l", selector)

    def pod(self, member):
        (pod,) = self.pods(member=member, attempt=self.status["attempt"])
        return pod

    def assert_released(self):
        eventually(lambda: all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in self.pods()))
