"""`rlhfuse fetch`: copies a run's folder off its claim, through a short-lived pod."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rlhfuse.cluster.kubectl import Kubectl, Object, owned_by
from rlhfuse.cluster.names import GROUP, PLURAL, STORAGE_MOUNT
from rlhfuse.errors import JobError, UserError
from rlhfuse.spec.pods import MAIN_CONTAINER

_LONGEST_COPY_SECONDS = 6 * 3600  # the pod ends by itself if this command is killed


class Source(NamedTuple):
    name: str
    """A job, or a folder on `claim`."""
    claim: str | None
    image: str | None


def fetch(source: Source, output: Path, kubectl: Kubectl, *, with_checkpoints: bool) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is not an empty folder; choose another --output")
    owner, place = _on_claim(source, kubectl) if source.claim else _of_job(source.name, kubectl)
    pod = _reader(owner, place | ({"image": source.image} if source.image else {}))
    reader = kubectl.object("create", "--filename=-", document=pod)["metadata"]["name"]
    try:
        _wait_for(reader, kubectl)
        _copy(kubectl, reader, f"{STORAGE_MOUNT}/{place['path']}", output, with_checkpoints)
    except OSError as error:
        raise JobError(f"cannot write {output}: {error.strerror}") from None
    except tarfile.TarError as error:
        raise JobError(f"the copy broke off ({error}); try again") from None
    finally:
        kubectl("delete", f"pod/{reader}", "--wait=false")
    print(f"The folder is in {output}, with {'its' if (output / 'model').exists() else 'no'} trained model")


def _of_job(name: str, kubectl: Kubectl) -> tuple[Object, Object]:
    if not (found := kubectl("get", f"{PLURAL}.{GROUP}/{name}", "--ignore-not-found", "--output=json")):
        raise UserError(
            f"there is no RLHFJob {name} in this namespace. If it was deleted, its folder is still on its claim: "
            f"add --claim {name}-run --image REGISTRY/rlhfuse-cpu:TAG"
        )
    job = json.loads(found)
    status = job.get("status", {})
    if status.get("phase") not in ("Complete", "Failed", "Suspended"):
        raise UserError(f"{name} is {status.get('phase', 'Pending')}; fetch it once it has ended or is suspended")
    if "output" not in status:
        raise UserError(f"{name} has never started, so it has no folder")
    return job, status["output"]


def _on_claim(source: Source, kubectl: Kubectl) -> tuple[Object, Object]:
    if not source.image:
        raise UserError("--claim needs --image, such as REGISTRY/rlhfuse-cpu:TAG, for the pod that reads it")
    access = {"securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}}
    claim = kubectl.object("get", f"persistentvolumeclaim/{source.claim}")
    return claim, {"claimName": source.claim, "path": source.name, "access": access}


def _wait_for(reader: str, kubectl: Kubectl) -> None:
    """A pull or a new node may take minutes, so a slow start is explained before it is given up."""
    ready = ("wait", "--for=condition=Ready", f"pod/{reader}")
    try:
        kubectl(*ready, "--timeout=10s")
    except JobError:
        warnings = kubectl.object("get", "events", f"--field-selector=involvedObject.name={reader},type=Warning")
        causes = dict.fromkeys(event["message"] for event in warnings["items"])
        print(f"waiting for pod {reader}, for 10 minutes at most", *causes, sep="\n  ", file=sys.stderr, flush=True)
        kubectl(*ready, "--timeout=10m")


def _copy(kubectl: Kubectl, pod: str, folder: str, output: Path, with_checkpoints: bool) -> None:
    wanted = {"run.json", "metrics.jsonl", "samples", "traces", "model", *["checkpoints"] * with_checkpoints}
    listing = ["sh", "-c", '[ ! -e "$0" ] || find "$0" -type f -printf "%P\\0"', folder]
    listed = kubectl("exec", pod, "--", *listing).split("\0")
    files = [PurePosixPath(file) for file in listed if file.partition("/")[0] in wanted]
    if not files:
        raise UserError(f"{folder} holds no run; a job that ends before its first step leaves none")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A copy that is cut short must not pass for a model. `kubectl cp` would hand the folder's name to a shell.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as holder:
        whole, packing = Path(holder, "run"), ["tar", "--create", "--directory", folder, *{f.parts[0] for f in files}]
        with kubectl.reading("exec", pod, "--", *packing) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            archive.extractall(whole, filter="data")
        if not all((whole / file).exists() for file in files):
            raise tarfile.ReadError("files are missing")
        whole.replace(output)


def _reader(owner: Object, output: Object) -> Object:
    container = {
        "name": MAIN_CONTAINER,
        "image": output["image"],
        "command": ["sleep", str(_LONGEST_COPY_SECONDS)],
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "storage", "mountPath": STORAGE_MOUNT, "readOnly": True}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": f"{owner['metadata']['name']}-fetch-", "ownerReferences": owned_by(owner)},
        "spec": {
            **output["access"],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{"name": "storage", "persistentVolumeClaim": {"claimName": output["claimName"]}}],
        },
    }
