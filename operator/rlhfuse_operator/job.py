"""An RLHFJob as it is stored, and the names of its children."""

import contextlib
import json
import re
from functools import cached_property
from typing import NamedTuple

from pydantic import ValidationError

from rlhfuse.cluster.kubectl import Object, owned_by
from rlhfuse.cluster.names import GROUP
from rlhfuse.planning.topology import plan_workers
from rlhfuse.spec.diagnostics import describe
from rlhfuse.spec.job import JobSpec, RLHFJob
from rlhfuse_operator.status import JobStatus

JOB_LABEL, UID_LABEL = f"{GROUP}/job", f"{GROUP}/job-uid"
ROLE_LABEL, MEMBER_LABEL, ATTEMPT_LABEL = f"{GROUP}/role", f"{GROUP}/member", f"{GROUP}/attempt"
COORDINATOR = "coordinator"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class JobKey(NamedTuple):
    namespace: str
    name: str


class Job:
    def __init__(self, stored: Object) -> None:
        self.stored = stored
        metadata = stored["metadata"]
        self.namespace: str = metadata["namespace"]
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.generation: int = metadata["generation"]
        self.own_labels: dict[str, str] = metadata.get("labels", {})
        self.status = JobStatus.model_validate(stored.get("status", {}))
        self.ttl_seconds: int | None = stored["spec"].get("ttlSecondsAfterFinished")

    @cached_property
    def manifest(self) -> RLHFJob:
        head = {name: self.stored[name] for name in ("apiVersion", "kind", "spec")}
        if self._was_applied_without_clipping():
            head["spec"] = head["spec"] | {"training": head["spec"]["training"] | {"maxGradNorm": None}}
        return RLHFJob.model_validate(head | {"metadata": {"name": self.name}})

    def _was_applied_without_clipping(self) -> bool:
        """`kubectl apply` drops a null, and the default then takes its place. Its annotation has what was written."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            applied = json.loads(self.stored["metadata"]["annotations"][_LAST_APPLIED])
            return applied["spec"]["training"]["maxGradNorm"] is None
        return False

    @property
    def spec(self) -> JobSpec:
        return self.manifest.spec

    def mistakes(self) -> list[str]:
        """Those that the CRD's schema and rules let through."""
        try:
            _ = self.manifest
        except ValidationError as error:
            return describe(error)
        return []

    @cached_property
    def members(self) -> dict[str, str]:
        """The role of each pod that an attempt has, by its short name."""
        workers = {plan.replica: plan.replica.rpartition("-")[0] for plan in plan_workers(self.spec.workers)}
        return {COORDINATOR: COORDINATOR} | workers

    @cached_property
    def stem(self) -> str:
        """Names the Service, so it is a DNS label. The uid keeps it apart from an earlier job of the same name."""
        name = re.sub(r"^(?=\d)", "job-", self.name.replace(".", "-"))[:30].rstrip("-")
        return f"{name}-{self.uid[:6]}"

    @property
    def attempt_name(self) -> str:
        return f"{self.stem}-{self.status.attempt}"

    def pod_name(self, member: str) -> str:
        return f"{self.attempt_name}-{member}"

    def child_metadata(self, name: str) -> Object:
        labels = {JOB_LABEL: self.name, UID_LABEL: self.uid, "app.kubernetes.io/managed-by": "rlhfuse"}
        owners = [owner | {"controller": True, "blockOwnerDeletion": True} for owner in owned_by(self.stored)]
        return {"name": name, "namespace": self.namespace, "labels": labels, "ownerReferences": owners}
