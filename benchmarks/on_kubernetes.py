"""Times the operator, and a job in pods beside the same job run here. `make bench-cluster` gives it a cluster."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median

from huggingface_hub import try_to_load_from_cache

from rlhfuse.cluster.kubectl import Kubectl, Object
from rlhfuse.errors import UserError, exit_status
from rlhfuse.spec.loading import read_job
from rlhfuse_operator.decisions.timing import RESYNC_SECONDS

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "examples" / "positive-reviews" / "grpo.yaml"
NAMESPACE = "rlhfuse-bench"
SEPARATE = "workers={generation: {replicas: 2}, reward: {replicas: 1}}"
PODS_PER_JOB = 5
_OPERATORS_WRITES = re.compile(
    r'^apiserver_request_total\{.*group="(|rlhfuse.io|networking.k8s.io)",'
    r'resource="(rlhfjobs|pods|services|secrets|networkpolicies|persistentvolumeclaims|events)",'
    r'.*verb="(POST|PUT|PATCH|APPLY|DELETE)".*\} (?P<count>\S+)$',
    re.MULTILINE,
)
kubectl = Kubectl(None, NAMESPACE)


def seconds_for(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def rlhfuse(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "rlhfuse", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


@contextmanager
def installed() -> Iterator[None]:
    if kubectl("get", "crd/rlhfjobs.rlhfuse.io", "--ignore-not-found"):
        raise UserError("this cluster has an installation of rlhfuse; the benchmark needs one that has none")
    registry, tag = os.environ["RLHFUSE_TEST_REGISTRY"], os.environ["RLHFUSE_TEST_TAG"]
    values = f"--set=image.registry={registry},image.tag={tag},scope=namespace,jobs.storage.claimName=shared"
    helm = ["helm", "install", "rlhfuse", str(ROOT / "charts" / "rlhfuse"), "-n", NAMESPACE, "--create-namespace"]
    claim = (ROOT / "examples" / "kubernetes" / "shared-claim.yaml").read_text()
    try:
        subprocess.run([*helm, "--wait", values], check=True, stdout=subprocess.DEVNULL)
        claim = claim.replace("busybox:stable", f"{registry}/rlhfuse-cpu:{tag}")
        subprocess.run(["kubectl", "create", "-n", NAMESPACE, "-f-", "-oname"], input=claim, text=True, check=True)
        kubectl("wait", "--for=condition=Ready", "pod/shell", "--timeout=5m")
        yield
    finally:
        kubectl("delete", f"namespace/{NAMESPACE}", "crd/rlhfjobs.rlhfuse.io", "--ignore-not-found")


def unschedulable_job(name: str) -> Object:
    """No node takes its pods, so that hundreds of them cost what the operator and the control plane spend."""
    job = read_job(DEMO, [SEPARATE, "podTemplate={spec: {nodeSelector: {none: such}}}"])
    return job.model_dump(mode="json", exclude_unset=True) | {"metadata": {"name": name}}


def apply_until_pods_exist(jobs: list[Object]) -> tuple[float, float]:
    """Seconds from the start of `kubectl apply` to its end, and to the last of the pods."""
    watch = ["kubectl", "get", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods?watch=true&resourceVersion=0"]
    names, pods = {job["metadata"]["name"] for job in jobs}, set[str]()
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher, ExitStack() as leaving:
        background = leaving.enter_context(ThreadPoolExecutor())  # a watch that is not read is closed
        leaving.callback(watcher.kill)
        assert watcher.stdout
        watcher.stdout.readline()  # a pod that exists already: the watch is open
        began = time.perf_counter()
        document = {"apiVersion": "v1", "kind": "List", "items": jobs}
        applying = background.submit(seconds_for, partial(kubectl, "apply", "--filename=-", document=document))
        while len(pods) < PODS_PER_JOB * len(jobs):
            metadata = json.loads(watcher.stdout.readline())["object"]["metadata"]
            if metadata.get("labels", {}).get("rlhfuse.io/job") in names:
                pods.add(metadata["name"])
        created = time.perf_counter() - began
        return applying.result(), created


def wait_until_explained() -> None:
    reasons = '--output=jsonpath={range .items[*]}{.status.conditions[0].reason}{"\\n"}{end}'
    while set(kubectl("get", "rlhfjobs", reasons).splitlines()) != {"Unschedulable"}:
        time.sleep(2)


def writes() -> int:
    """By anyone, to any kind that the operator may write."""
    return sum(int(float(line["count"])) for line in _OPERATORS_WRITES.finditer(kubectl("get", "--raw", "/metrics")))


def time_one_job(repeats: int) -> None:
    times = []
    for index in range(1 + repeats):
        times.append(apply_until_pods_exist([unschedulable_job(f"one-{index}")]))
        time.sleep(2)
    # An API server that checks owner references refuses those to a new CRD for up to 30 s.
    print(f"the first job after installing: {times[0][1]:.2f} s")
    applied, created = zip(*times[1:], strict=True)
    print(f"apply to the last of {PODS_PER_JOB} pods: median {median(created):.2f} s, longest {max(created):.2f} s")
    print(f"  of which kubectl itself: {median(applied):.2f} s")
    kubectl("delete", "rlhfjobs", "--all", "--cascade=foreground")


def time_many_jobs(count: int) -> None:
    before, began = writes(), time.perf_counter()
    applied, created = apply_until_pods_exist([unschedulable_job(f"many-{index}") for index in range(count)])
    wait_until_explained()
    print(f"{count} jobs: applied after {applied:.1f} s, all {PODS_PER_JOB * count} pods exist after {created:.1f} s")
    print(f"  every status gives the scheduler's reason after {time.perf_counter() - began:.1f} s")
    settled = before
    while settled != (so_far := writes()):
        settled = so_far
        time.sleep(5)
    time.sleep(idle := 2 * RESYNC_SECONDS)
    print(f"  writes: {settled - before} until quiet, then {writes() - settled} in {idle} s")
    peak = kubectl("exec", "deployment/rlhfuse-operator", "--", "grep", "VmHWM", "/proc/1/status").split()[1]
    print(f"  the operator's peak resident memory: {int(peak) * 1024 / 1e6:.0f} MB")


def mean_step(run: Path, name: str) -> float:
    return fmean(json.loads(line)[name] for line in (run / "metrics.jsonl").read_text().splitlines())


def time_steps(steps: int, repeats: int) -> None:
    spec = read_job(DEMO, []).spec.model_dump()
    models = {"models.actor.path": spec["models"]["actor"]["path"], "rewards.0.path": spec["rewards"][0]["path"]}
    here = {field: Path(str(try_to_load_from_cache(name, "config.json"))).parent for field, name in models.items()}
    with tempfile.TemporaryDirectory() as scratch:
        for field, folder in here.items():
            kubectl("cp", str(shutil.copytree(folder, Path(scratch, field))), f"shell:/storage/{field}")
        shared = ["--set", SEPARATE, f"training.steps={steps}"]
        for index in range(repeats):  # in turns, so that a drifting machine favours neither
            local, pods = Path(scratch, f"local-{index}"), Path(scratch, f"pods-{index}")
            paths = [f"{field}={folder}" for field, folder in here.items()]
            whole = seconds_for(partial(rlhfuse, "run", DEMO, "--output", local, *shared, *paths))
            report_steps("local", local, f"{whole:.1f} s in all")

            paths = [f"{field}=/storage/{field}" for field in here]
            submit = partial(rlhfuse, "submit", DEMO, "-n", NAMESPACE, *shared, *paths, f"storage.path=run-{index}")
            wait = partial(kubectl, "wait", "--for=condition=Complete", "rlhfjobs", "--all", "--timeout=30m")
            fetch = partial(rlhfuse, "fetch", "positive-reviews", "-n", NAMESPACE, "--output", pods)
            submitted, waited, fetched = seconds_for(submit), seconds_for(wait), seconds_for(fetch)
            report_steps("pods", pods, f"submit {submitted:.1f} s, {waited:.1f} s to Complete, fetch {fetched:.1f} s")
            kubectl("delete", "rlhfjobs", "--all", "--cascade=foreground")
        local_step, pod_step = (
            fmean(mean_step(run, "step_seconds") for run in Path(scratch).glob(f"{side}-*"))
            for side in ("local", "pods")
        )
    print(f"a step in pods takes {pod_step / local_step:.3f} of a local one")


def report_steps(side: str, run: Path, rest: str) -> None:
    step, sync, tokens = (mean_step(run, name) for name in ("step_seconds", "sync_seconds", "completion_tokens"))
    print(f"{side:>5}: {step:.2f} s a step of {tokens:.0f} tokens, {sync:.2f} s of it weight sync; {rest}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="how many to apply at once; 0 leaves the operator out")
    parser.add_argument("--steps", type=int, default=8, help="of each training run; 0 leaves training out")
    arguments = parser.parse_args()
    if reason := os.environ.get("RLHFUSE_TEST_SKIP"):
        raise UserError(reason)
    os.environ["KUBECONFIG"] = os.environ["RLHFUSE_TEST_KUBECONFIG"]
    with installed():
        if arguments.steps:
            time_steps(arguments.steps, repeats=2)
        if arguments.jobs:
            time_one_job(repeats=10)
            time_many_jobs(arguments.jobs)
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
