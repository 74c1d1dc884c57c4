"""A phase as Kubernetes' standard conditions, and a change of status as an Event."""

from typing import NamedTuple

from rlhfuse_operator.decisions.observed import Cause, Observed
from rlhfuse_operator.status import Condition, JobStatus, Phase

_ORDINARY = ("PodsStarting", "PodsRunning", "WaitingForAdmission", "WaitingForOldPods", "Suspended", "Trained")
_LONGEST_MESSAGE = 2000


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def in_phase(seen: Observed, status: JobStatus, phase: Phase, cause: Cause | None) -> JobStatus:
    """With no cause, the conditions keep the one that they give."""
    conditions = {condition.type: condition for condition in status.conditions}

    def put(kind: str, holds: bool, cause: Cause) -> None:
        before = conditions.get(kind)
        conditions[kind] = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=cause.reason,
            message=cause.message[:_LONGEST_MESSAGE],
            last_transition_time=before.last_transition_time if before and before.status == str(holds) else seen.now,
            observed_generation=seen.job.generation,
        )

    if cause:
        put("Running", phase == "Running", cause)
        if phase in ("Suspended", "Complete", "Failed"):
            put(phase, True, cause)
        if phase != "Suspended" and "Suspended" in conditions:
            put("Suspended", False, Cause("Resumed", "the job is not suspended"))
    observed = {"observed_generation": seen.job.generation}
    return status.but(phase=phase, conditions=[each.but(**observed) for each in conditions.values()], **observed)


def event_for(before: JobStatus, after: JobStatus) -> Event | None:
    old, new = before.condition("Running"), after.condition("Running")
    if not new or (old and (old.reason, before.phase) == (new.reason, after.phase)):
        return None
    return Event("Normal" if new.reason in _ORDINARY else "Warning", new.reason, new.message)
