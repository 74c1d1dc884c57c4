"""Which pods a status has no more use for."""

from typing import NamedTuple

from rlhfuse_operator.decisions.observed import Observed
from rlhfuse_operator.job import COORDINATOR
from rlhfuse_operator.pod import Pod
from rlhfuse_operator.status import JobStatus


class Cleanup(NamedTuple):
    to_stop: list[Pod]
    """Their processes end and their devices are freed, and their logs stay."""
    to_delete: list[Pod]


def cleanup_for(seen: Observed, status: JobStatus) -> Cleanup:
    cleanup = Cleanup([], [])
    for pod in seen.own:
        if pod.is_deleted or (pod.is_of(status.attempt) and not status.is_finished):
            continue
        if not (_explains(pod, status) and (pod.has_logs or pod.is_over)):
            cleanup.to_delete.append(pod)
        elif not pod.is_over and pod.spec.get("activeDeadlineSeconds") != 1 and not _is_ending_alone(pod):
            cleanup.to_stop.append(pod)
    return cleanup


def _explains(pod: Pod, status: JobStatus) -> bool:
    if status.phase == "Suspended":
        return False
    if status.phase == "Complete" and pod.is_of(status.attempt):
        return bool(pod.role == COORDINATOR)
    return status.last_failure is not None and pod.is_of(status.last_failure.attempt)


def _is_ending_alone(pod: Pod) -> bool:
    """A pod's phase follows its last container's end a moment later. A deadline now would pass for the cause."""
    return all("terminated" in container["state"] for container in pod.containers)
