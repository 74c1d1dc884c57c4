"""A pod as it is stored, read for what the operator decides by."""

from functools import cached_property

from pydantic import ValidationError

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.report import LastWords
from rlhfuse.spec.pods import MAIN_CONTAINER
from rlhfuse_operator.job import ATTEMPT_LABEL, ROLE_LABEL, UID_LABEL


class Pod:
    def __init__(self, stored: Object) -> None:
        self.metadata: Object = stored["metadata"]
        self.spec: Object = stored["spec"]
        self.status: Object = stored.get("status", {})
        self.name: str = self.metadata["name"]
        self.job_uid, self.role, self._attempt = map(
            self.metadata["labels"].get, (UID_LABEL, ROLE_LABEL, ATTEMPT_LABEL)
        )
        self.containers: list[Object] = [
            *self.status.get("initContainerStatuses", []),
            *self.status.get("containerStatuses", []),
        ]
        self._main: Object = next((each for each in self.containers if each["name"] == MAIN_CONTAINER), {})

    def is_of(self, attempt: int) -> bool:
        return bool(self._attempt == str(attempt))

    def condition(self, kind: str) -> Object:
        return next((each for each in self.status.get("conditions", []) if each["type"] == kind), {})

    @property
    def is_queued(self) -> bool:
        return bool(self.spec.get("schedulingGates"))

    @property
    def is_scheduled(self) -> bool:
        return "nodeName" in self.spec

    @property
    def has_started(self) -> bool:
        """Unlike readiness, this is not taken back when a node falls silent."""
        return bool(self._main.get("started") or self.ending)

    @property
    def has_logs(self) -> bool:
        return any(each["state"].keys() & {"running", "terminated"} for each in self.containers)

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def is_over(self) -> bool:
        """Nothing runs in it, and it holds no device."""
        return self.status.get("phase") in ("Succeeded", "Failed") or (self.is_deleted and not self.is_scheduled)

    @property
    def ending(self) -> Object:
        """How the job's container ended, if it has. A sidecar may keep the pod running after that."""
        ending: Object = self._main.get("state", {}).get("terminated", {})
        return ending

    @cached_property
    def last_words(self) -> LastWords | None:
        try:
            return LastWords.model_validate_json(self.ending.get("message", ""))
        except ValidationError:
            return None

    @property
    def has_succeeded(self) -> bool:
        return self.ending.get("exitCode") == 0 and self.last_words is not None
