"""Lays one pod template over another."""

from pathlib import PurePosixPath
from typing import Any

from rlhfuse.cluster.kubectl import Object
from rlhfuse.spec.pods import MAIN_CONTAINER, PodTemplate

_SHARED_MEMORY = PurePosixPath("/dev/shm")
_ENTRY_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}
_JOINED = ("envFrom", "imagePullSecrets", "initContainers", "ports", "tolerations")


def as_object(template: PodTemplate | None) -> Object:
    return template.model_dump(exclude_none=True) if template else {}


def overlay(under: Any, over: Any, field: str = "") -> Any:
    """Mappings merge. So do containers of one name; any other keyed entry, and a probe, is replaced whole."""
    if isinstance(under, dict) and isinstance(over, dict) and not field.endswith("Probe"):
        return under | {key: overlay(under.get(key), value, key) for key, value in over.items()}
    if not (isinstance(under, list) and isinstance(over, list)):
        return over
    if key := _ENTRY_KEYS.get(field):
        entries = {_identity(entry, key): entry for entry in under}
        for entry in over:
            identity = _identity(entry, key)
            entries[identity] = overlay(entries.get(identity), entry) if field == "containers" else entry
        return list(entries.values())
    return under + [entry for entry in over if entry not in under] if field in _JOINED else over


def _identity(entry: Any, key: str) -> PurePosixPath:
    """As a path, so that /dev/shm/ is /dev/shm."""
    return PurePosixPath(str(entry.get(key) if isinstance(entry, dict) else entry))


def main_container(pod: Object) -> Object:
    container: Object = next(each for each in pod["spec"]["containers"] if each["name"] == MAIN_CONTAINER)
    return container


def for_main_container(**fields: Any) -> Object:
    return {"spec": {"containers": [{"name": MAIN_CONTAINER, **fields}]}}


def with_shared_memory(pod: Object) -> Object:
    """Exactly one /dev/shm, in memory: NCCL outgrows a runtime's 64 MB. A template's emptyDir keeps its size limit."""
    mounted = {
        each["name"] for each in main_container(pod)["volumeMounts"] if _identity(each, "mountPath") == _SHARED_MEMORY
    }
    theirs = (volume for volume in pod["spec"]["volumes"] if volume["name"] in mounted and "emptyDir" in volume)
    volume = overlay(next(theirs, {"name": "rlhfuse-shm"}), {"emptyDir": {"medium": "Memory"}})
    mount = for_main_container(volumeMounts=[{"name": volume["name"], "mountPath": str(_SHARED_MEMORY)}])
    merged: Object = overlay(overlay(pod, mount), {"spec": {"volumes": [volume]}})
    return merged
