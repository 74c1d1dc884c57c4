"""`rlhfuse fetch`: copies a run's folder off its claim, through a short-lived pod."""

import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from rlhfuse.cluster.kubectl import Kubectl, Object, owned_by
from rlhfuse.cluster.names import GROUP, PLURAL, STORAGE_MOUNT
from rlhfuse.errors import JobError, UserError
from rlhfuse.spec.pods import MAIN_CONTAINER

_LONGEST_COPY_SECONDS = 6 * 3600  # the pod ends by itself if this command is killed


def fetch(name: str, output: Path, kubectl: Kubectl, *, with_checkpoints: bool) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is not an empty folder; choose another --output")
    job = kubectl.object("get", f"{PLURAL}.{GROUP}/{name}")
    status = job.get("status", {})
    if status.get("phase") not in ("Complete", "Failed", "Suspended"):
        raise UserError(f"{name} is {status.get('phase', 'Pending')}; fetch it once it has ended or is suspended")
    if "output" not in status:
        raise UserError(f"{name} has never started, so it has no folder")
    reader = kubectl.object("create", "--filename=-", document=_reader(job))["metadata"]["name"]
    try:
        kubectl("wait", "--for=condition=Ready", f"pod/{reader}", "--timeout=10m")
        _copy(kubectl, reader, f"{STORAGE_MOUNT}/{status['output']['path']}", output, with_checkpoints)
    except OSError as error:
        raise JobError(f"cannot write {output}: {error.strerror}") from None
    except tarfile.TarError as error:
        raise JobError(f"the copy broke off ({error}); try again") from None
    finally:
        kubectl("delete", f"pod/{reader}", "--wait=false")
    print(f"{name} is {status['phase']}. Its folder is in {output}")


def _copy(kubectl: Kubectl, pod: str, folder: str, output: Path, with_checkpoints: bool) -> None:
    wanted = {"run.json", "metrics.jsonl", "samples", "model", *["checkpoints"] * with_checkpoints}
    listed = kubectl("exec", pod, "--", "find", folder, "-type", "f", "-printf", "%P\\0").split("\0")
    files = [PurePosixPath(file) for file in listed if file.partition("/")[0] in wanted]
    if not files:
        raise UserError(f"{folder} holds no run: the job ended before its first step")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A copy that is cut short must not pass for a model. `kubectl cp` would hand the folder's name to a shell.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as holder:
        whole, packing = Path(holder, "run"), ["tar", "--create", "--directory", folder, *{f.parts[0] for f in files}]
        with kubectl.reading("exec", pod, "--", *packing) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            archive.extractall(whole, filter="data")
        if not all((whole / file).exists() for file in files):
            raise tarfile.ReadError("files are missing")
        whole.replace(output)


def _reader(job: Object) -> Object:
    output = job["status"]["output"]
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
        "metadata": {"generateName": f"{job['metadata']['name']}-fetch-", "ownerReferences": owned_by(job)},
        "spec": {
            **output["access"],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{"name": "storage", "persistentVolumeClaim": {"claimName": output["claimName"]}}],
        },
    }
