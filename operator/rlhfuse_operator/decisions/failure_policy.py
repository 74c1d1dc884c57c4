"""Whether an attempt has failed, and whether another follows."""

from datetime import datetime, timedelta

from rlhfuse_operator.decisions.diagnosis import deletion, why_ended, why_waiting
from rlhfuse_operator.decisions.observed import Cause, Observed, Retry

# A coordinator sees a worker die before the kubelet says how, and the worker's end is the better explanation.
_KUBELET_LAG = timedelta(seconds=3)
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 10, 360


def failure_of(seen: Observed) -> Cause | None:
    job, status = seen.job, seen.job.status
    causes = [cause for pod in seen.current if (cause := why_ended(pod))]
    if status.pods_created:
        missing = {job.pod_name(member) for member in job.members} - {pod.name for pod in seen.current}
        causes += map(deletion, sorted(missing))
    if seen.obstacle and seen.obstacle.retry is Retry.NEVER:
        causes.append(seen.obstacle)
    if not causes:
        return _late_start(seen)
    cause = min(causes, key=_rank)
    if cause.reason == "TrainingFailed" and seen.coordinator:
        ended = datetime.fromisoformat(seen.coordinator.ending["finishedAt"])
        return None if seen.now < ended + _KUBELET_LAG else cause
    return cause


def _rank(cause: Cause) -> tuple[bool, bool, bool]:
    return cause.retry is not Retry.FREE, cause.retry is not Retry.NEVER, cause.reason == "TrainingFailed"


def startup_deadline(seen: Observed) -> datetime | None:
    began = seen.job.status.attempt_start_time
    if not began or has_started(seen) or any(pod.is_queued for pod in seen.current):
        return None
    return began + timedelta(seconds=seen.job.spec.startup_deadline_seconds)


def has_started(seen: Observed) -> bool:
    return _all_listen(seen) and not seen.unreachable


def hold_up(seen: Observed) -> Cause | None:
    return seen.unreachable if _all_listen(seen) else seen.obstacle or why_waiting(seen.current)


def _all_listen(seen: Observed) -> bool:
    return sum(pod.has_started for pod in seen.current) >= len(seen.job.members)


def _late_start(seen: Observed) -> Cause | None:
    if not (deadline := startup_deadline(seen)) or seen.now < deadline:
        return None
    late = [pod for pod in seen.current if not pod.has_started]
    cause = known.message if (known := hold_up(seen)) else f"waiting for {', '.join(pod.name for pod in late[:3])}"
    seconds = seen.job.spec.startup_deadline_seconds
    return Cause("StartupDeadlineExceeded", f"the job had not started after {seconds} s: {cause}")


def backoff(restarts: int) -> timedelta:
    """The wait before the restart of this number, from 1."""
    return timedelta(seconds=min(_FIRST_BACKOFF_SECONDS * 2 ** min(restarts - 1, 16), _LONGEST_BACKOFF_SECONDS))
