"""A job's next status. Nothing here reads a clock or calls the API server."""

from datetime import datetime, timedelta

from rlhfuse_operator.decisions.conditions import in_phase
from rlhfuse_operator.decisions.failure_policy import backoff, failure_of, has_started, hold_up
from rlhfuse_operator.decisions.observed import Cause, Observed, Retry
from rlhfuse_operator.job import COORDINATOR
from rlhfuse_operator.status import Failure, JobStatus


def should_launch(seen: Observed) -> bool:
    job = seen.job
    if job.status.is_finished or job.status.pods_created or job.mistakes() or job.spec.suspend:
        return False
    return not (seen.lingering or seen.is_backing_off or _is_overdue(seen))


def next_status(seen: Observed) -> JobStatus:
    job, status = seen.job, seen.job.status
    if status.is_finished:
        return in_phase(seen, status, status.phase, None)
    if mistakes := job.mistakes():
        return _failed(seen, status, Cause("InvalidJob", "; ".join(mistakes)))
    status = _with_progress(seen, status)
    if seen.coordinator and seen.coordinator.has_succeeded:
        place = f"{status.output.path}/model on the claim {status.output.claim_name}" if status.output else "its folder"
        done = Cause("Trained", f"trained for {status.step} steps; the model is in {place}")
        return in_phase(seen, status.but(completion_time=seen.now), "Complete", done)
    if job.spec.suspend:
        status = _next_attempt(status) if seen.current or status.pods_created else status
        times = dict.fromkeys(("start_time", "queued_time", "attempt_start_time", "retry_time"))
        status = status.but(**times, coordinator_pod=None)
        return in_phase(seen, status, "Suspended", Cause("Suspended", "spec.suspend is true"))
    if _is_overdue(seen):
        cause = Cause("DeadlineExceeded", f"not finished after {job.spec.active_deadline_seconds} s")
        return _failed(seen, _noting(seen, status, cause) if seen.current else status, cause)
    if failure := failure_of(seen):
        return _after_failure(seen, _noting(seen, status, failure), failure)
    return _under_way(seen, status)


def active_deadline(seen: Observed) -> datetime | None:
    began, seconds = seen.job.status.start_time, seen.job.spec.active_deadline_seconds
    return began + timedelta(seconds=seconds) if began and seconds and not seen.job.status.queued_time else None


def _is_overdue(seen: Observed) -> bool:
    return (deadline := active_deadline(seen)) is not None and seen.now >= deadline


def _with_progress(seen: Observed, status: JobStatus) -> JobStatus:
    job = seen.job
    if seen.output:
        names = {"coordinator_pod": job.pod_name(COORDINATOR), "secret_name": job.stem}
        status = status.but(pods_created=True, output=seen.output, **names)
    words = seen.coordinator.last_words if seen.coordinator else None
    standing = words.standing if words else seen.standing
    if not standing or not standing.has_begun:
        return status
    reward, kl = (None if value is None else float(f"{value:.4g}") for value in (standing.reward, standing.kl))
    return status.but(step=standing.step, reward=reward, kl=kl)


def _next_attempt(status: JobStatus) -> JobStatus:
    return status.but(attempt=status.attempt + 1, pods_created=False, attempt_start_time=None)


def _noting(seen: Observed, status: JobStatus, cause: Cause) -> JobStatus:
    return status.but(
        last_failure=Failure(attempt=status.attempt, reason=cause.reason, message=cause.message, time=seen.now)
    )


def _failed(seen: Observed, status: JobStatus, cause: Cause) -> JobStatus:
    return in_phase(seen, status.but(completion_time=seen.now), "Failed", cause)


def _after_failure(seen: Observed, status: JobStatus, cause: Cause) -> JobStatus:
    if cause.retry is Retry.NEVER:
        return _failed(seen, status, cause)
    if cause.retry is Retry.COUNTED:
        if status.restarts >= seen.job.spec.backoff_limit:
            return _failed(seen, status, Cause("BackoffLimitExceeded", f"{cause.reason}: {cause.message}"))
        status = status.but(restarts=status.restarts + 1, retry_time=seen.now + backoff(status.restarts + 1))
    return in_phase(seen, _next_attempt(status), "Restarting", cause)


def _under_way(seen: Observed, status: JobStatus) -> JobStatus:
    if seen.is_backing_off:
        return in_phase(seen, status, "Restarting", None)
    if not seen.current and (old := seen.lingering):
        waiting = Cause("WaitingForOldPods", f"pod {old.name} must end first, as it may write the run's folder")
        return in_phase(seen, status, "Restarting" if status.phase == "Restarting" else "Pending", waiting)
    status = status.but(retry_time=None)
    if gated := next((pod for pod in seen.current if pod.is_queued), None):
        gate = Cause("WaitingForAdmission", f"the pods wait behind the gate {gated.spec['schedulingGates'][0]['name']}")
        status = status.but(attempt_start_time=None, queued_time=status.queued_time or seen.now)
        return in_phase(seen, status, "Queued", seen.obstacle or gate)
    began = status.start_time + (seen.now - (status.queued_time or seen.now)) if status.start_time else seen.now
    status = status.but(start_time=began, queued_time=None, attempt_start_time=status.attempt_start_time or seen.now)
    if has_started(seen):
        return in_phase(seen, status, "Running", Cause("PodsRunning", f"all {len(seen.current)} pods are running"))
    starting = Cause("PodsStarting", f"attempt {status.attempt}: {len(seen.job.members)} pods are starting")
    return in_phase(seen, status, "Starting", hold_up(seen) or starting)
