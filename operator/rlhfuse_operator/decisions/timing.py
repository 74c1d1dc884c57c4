"""When a job needs looking at again, if nothing about it changes before."""

from datetime import datetime, timedelta

from rlhfuse_operator.decisions.failure_policy import startup_deadline
from rlhfuse_operator.decisions.lifecycle import active_deadline
from rlhfuse_operator.decisions.observed import Observed

POLL_SECONDS = 5
RESYNC_SECONDS = 60  # covers for a watch that has lost an event


def expiry(seen: Observed) -> datetime | None:
    ended, seconds = seen.job.status.completion_time, seen.job.ttl_seconds
    return ended + timedelta(seconds=seconds) if ended and seconds is not None else None


def seconds_to_next_look(seen: Observed) -> float | None:
    status = seen.job.status
    if status.is_finished or status.phase == "Suspended":
        period = None if all(pod.is_over for pod in seen.own) else RESYNC_SECONDS
        moments = [expiry(seen)]
    else:
        # Progress, a kubelet's Events and a quota that frees up all come with no change to the job or its pods.
        period = POLL_SECONDS if seen.obstacle or any(pod.is_scheduled for pod in seen.current) else RESYNC_SECONDS
        moments = [status.retry_time, active_deadline(seen), startup_deadline(seen)]
    waits = [max(1.0, (moment - seen.now).total_seconds()) for moment in moments if moment]
    return min(filter(None, [period, *waits]), default=None)
