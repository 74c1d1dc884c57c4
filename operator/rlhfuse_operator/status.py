"""An RLHFJob's `status`. It is all that the operator remembers."""

from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field

from rlhfuse.spec.section import Section

Phase = Literal["Pending", "Queued", "Starting", "Running", "Restarting", "Suspended", "Complete", "Failed"]


class StatusSection(Section):
    model_config = ConfigDict(validate_by_name=True, extra="ignore")

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Condition(StatusSection):
    type: str
    """`Running`, `Suspended`, `Complete` or `Failed`."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause, with the pod that it concerns."""
    last_transition_time: AwareDatetime
    """When `status` last changed."""
    observed_generation: int
    """The generation of the job that it describes."""


class Failure(StatusSection):
    attempt: int
    """The attempt that it ended. That attempt's pods are kept, stopped, for their logs."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause, with the pod that it concerns."""
    time: AwareDatetime
    """When it was seen."""


class Output(StatusSection):
    claim_name: str
    """The PersistentVolumeClaim. It outlives the job."""
    path: str
    """The run's folder inside it."""
    image: str
    """The image in which `rlhfuse fetch` reads it."""
    access: dict[str, Any]
    """The fields that a pod needs to read it."""


class JobStatus(StatusSection):
    phase: Phase = "Pending"
    """A summary of the conditions."""
    conditions: Annotated[
        list[Condition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = Field(default_factory=list)
    """`Running` says why a job is not running. `Complete` and `Failed` are final."""
    observed_generation: int | None = None
    """The generation of the job that this describes."""
    step: int = 0
    """Steps finished. After a restart it returns to the last checkpoint's."""
    reward: float | None = None
    """That step's mean reward."""
    kl: float | None = None
    """That step's KL to the reference."""
    restarts: int = 0
    """Retries spent, of `backoffLimit`."""
    attempt: int = 1
    """Numbers the job's sets of pods. A restart and a suspension each begin another."""
    pods_created: bool = False
    """All of this attempt's pods were created, so one that is missing has been deleted."""
    attempt_start_time: AwareDatetime | None = None
    """`startupDeadlineSeconds` counts from here."""
    retry_time: AwareDatetime | None = None
    """The next attempt begins no sooner."""
    start_time: AwareDatetime | None = None
    """`activeDeadlineSeconds` counts from here. Time in a queue moves it on."""
    queued_time: AwareDatetime | None = None
    """Since when its pods have waited for admission."""
    completion_time: AwareDatetime | None = None
    """When it completed or failed. `ttlSecondsAfterFinished` counts from here."""
    last_failure: Failure | None = None
    """What ended the newest attempt that failed."""
    coordinator_pod: str | None = None
    """The newest pod to hold the training log and serve the HTTP API."""
    secret_name: str | None = None
    """The Secret whose key `token` opens the HTTP API."""
    output: Output | None = None
    """Where the run's folder is."""

    @property
    def is_finished(self) -> bool:
        return self.phase in ("Complete", "Failed")

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
