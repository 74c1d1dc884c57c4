"""The claim that holds a run's folder, and what mounting it asks of a pod."""

import json
from typing import NamedTuple

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import STORAGE_MOUNT
from rlhfuse.planning.topology import Role
from rlhfuse.spec.cluster import Storage
from rlhfuse_operator.children.templates import for_main_container, overlay
from rlhfuse_operator.job import ATTEMPT_LABEL, COORDINATOR, JOB_LABEL, MEMBER_LABEL, UID_LABEL, Job
from rlhfuse_operator.settings import Settings

_VOLUME = "rlhfuse-storage"
LEAD_TRAINER = f"{Role.TRAINER}-0"


class Place(NamedTuple):
    claim_name: str
    path: str
    claim: Object | None
    """To create if there is none. None for a claim that the user brings."""


def place_of(job: Job, settings: Settings) -> Place:
    storage = Storage.model_validate(
        settings.storage.model_dump(exclude_none=True) | job.spec.storage.model_dump(exclude_none=True)
    )
    path = storage.path or job.name
    if storage.claim_name:
        return Place(storage.claim_name, path, None)
    name = f"{job.name}-run"
    spec = {"accessModes": [storage.access_mode], "resources": {"requests": {"storage": storage.size}}}
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": job.namespace, "labels": {JOB_LABEL: job.name}},  # and no owner
        "spec": spec | ({"storageClassName": storage.storage_class_name} if storage.storage_class_name else {}),
    }
    return Place(name, path, claim)


def with_storage(pod: Object, job: Job, member: str, claim: Object) -> Object:
    """Where the claim can be on one node only, those that need it join the lead trainer, and the rest are free."""
    is_shared = "ReadWriteMany" in claim["spec"]["accessModes"]
    training = job.manifest.without_cluster_fields().spec.model_dump(include={"models", "rewards"})
    writes = job.members[member] in (COORDINATOR, Role.TRAINER)
    if not (is_shared or writes or STORAGE_MOUNT in json.dumps([training, pod["spec"]])):
        return pod
    mount = for_main_container(volumeMounts=[{"name": _VOLUME, "mountPath": STORAGE_MOUNT}])
    mount["spec"]["volumes"] = [{"name": _VOLUME, "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}]
    if not is_shared and member != LEAD_TRAINER:
        lead = {UID_LABEL: job.uid, ATTEMPT_LABEL: str(job.status.attempt), MEMBER_LABEL: LEAD_TRAINER}
        term = {"labelSelector": {"matchLabels": lead}, "topologyKey": "kubernetes.io/hostname"}
        mount["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    mounted: Object = overlay(pod, mount)
    return mounted
