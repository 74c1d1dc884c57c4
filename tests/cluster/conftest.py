import os
import re

import pytest

import kube
from hub import serving
from kube import CRD, NAMESPACE, ClusterJob, Refused, get, kubectl, remove_all

SHARED_CLAIM = (kube.ROOT / "examples" / "kubernetes" / "shared-claim.yaml").read_text()


@pytest.fixture(scope="session", autouse=True)
def cluster():
    if "RLHFUSE_TEST_KUBECONFIG" not in os.environ:
        pytest.skip(os.environ.get("RLHFUSE_TEST_SKIP", "RLHFUSE_TEST_KUBECONFIG is not set; run `make test-cluster`"))
    try:
        owner = get(CRD)["metadata"].get("annotations", {}).get("meta.helm.sh/release-namespace")
    except Refused as refusal:
        assert "NotFound" in str(refusal)
    else:
        if owner != NAMESPACE:  # the tests end by deleting the CRD, and every job with it
            pytest.exit("this cluster has an installation of rlhfuse; the tests need one that has none", 1)


@pytest.fixture(scope="module")
def installed(actor_path):
    """A module's operator, in a namespace that admits only `restricted` pods."""
    if not kubectl("get", "pod", "shell", "--ignore-not-found"):
        remove_all()
        kubectl("create", "namespace", NAMESPACE)
        kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        kube.install_chart()
        kubectl("create", "-f", "-", given=SHARED_CLAIM.replace("busybox:stable", kube.IMAGE))
        kubectl("wait", "--for=condition=Ready", "pod/shell", "--timeout=5m")
        kube.on_claim("mkdir", "/storage/models")
        kubectl("cp", actor_path, f"shell:{kube.ACTOR}")


@pytest.fixture(scope="session", autouse=True)
def tidy(cluster):
    remove_all()
    yield
    remove_all()


@pytest.fixture
def new_job(installed, request, tmp_path):
    """Makes jobs named after the test, and deletes them after it."""
    stem = re.sub("[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))[-50:].strip("-")

    def make(suffix="", name=None, **changes):
        return ClusterJob(tmp_path / f"job{suffix}", name or stem + suffix, **changes)

    yield make
    kubectl("delete", "rlhfjobs", "--all")


@pytest.fixture
def serve_hub():
    if "RLHFUSE_TEST_HOST" not in os.environ:
        pytest.skip("RLHFUSE_TEST_HOST does not say how pods reach this machine")
    return lambda repositories, token=None: serving(os.environ["RLHFUSE_TEST_HOST"], repositories, token)
