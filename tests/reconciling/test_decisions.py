"""Orders of events that a real cluster cannot be made to produce on demand."""

from datetime import UTC, datetime, timedelta

import pytest

from rlhfuse.cluster.report import LastWords, Standing
from rlhfuse.errors import JobError
from rlhfuse_operator.decisions.cleanup import cleanup_for
from rlhfuse_operator.decisions.failure_policy import backoff
from rlhfuse_operator.decisions.lifecycle import next_status, should_launch
from rlhfuse_operator.decisions.observed import Observed
from rlhfuse_operator.pod import Pod
from stored import stored_job

NOW = datetime(2027, 1, 2, tzinfo=UTC)
RUNNING = {"phase": "Running", "podsCreated": True, "attemptStartTime": NOW - timedelta(days=1)}
LOST_WORKER = LastWords.of(Standing(), JobError("trainer-0 failed: Socket closed")).model_dump_json()
TRAINED = LastWords.of(Standing(step=100, has_begun=True), None).model_dump_json()


def pod(job, member, ending=None, sidecar=False, deleted=False, attempt=1, **status):
    metadata = job.child_metadata(job.pod_name(member)) | ({"deletionTimestamp": "then"} if deleted else {})
    metadata["labels"] |= {"rlhfuse.io/role": member.partition("-")[0], "rlhfuse.io/attempt": str(attempt)}
    state = {"terminated": {"finishedAt": NOW.isoformat()} | ending} if ending else {"running": {}}
    containers = [{"name": "rlhfuse", "started": not ending, "state": state}]
    containers += [{"name": "proxy", "state": {"running": {}}}] * sidecar
    phase = "Failed" if ending and not sidecar else "Running"
    status = {"phase": phase, "containerStatuses": containers} | status
    return Pod({"metadata": metadata, "spec": {"nodeName": "node"}, "status": status})


def test_a_workers_end_explains_the_coordinators():
    job = stored_job(status=RUNNING)
    coordinator = pod(job, "coordinator", {"exitCode": 1, "message": LOST_WORKER})
    unreported = [coordinator, pod(job, "trainer-0")]
    assert next_status(Observed(job, unreported, NOW)).phase == "Running"
    assert "Socket closed" in next_status(Observed(job, unreported, NOW + timedelta(seconds=3))).last_failure.message
    killed = pod(job, "trainer-0", {"exitCode": 137, "reason": "OOMKilled"})
    assert next_status(Observed(job, [coordinator, killed], NOW)).last_failure.reason == "OOMKilled"


@pytest.mark.parametrize(
    ("mark", "reason", "restarts"),
    [("DisruptionTarget", "Terminated", 0), ("TerminationTarget", None, 0), ("DisruptionTarget", "Evicted", 1)],
)
def test_only_preemption_is_free(mark, reason, restarts):
    job = stored_job(status=RUNNING)
    lost = pod(job, "trainer-0", {"exitCode": 143}, reason=reason, conditions=[{"type": mark, "status": "True"}])
    status = next_status(Observed(job, [pod(job, "coordinator", {"exitCode": 1, "message": LOST_WORKER}), lost], NOW))
    assert (status.phase, status.attempt, status.restarts) == ("Restarting", 2, restarts)


def test_success_stands_against_all_that_comes_with_it():
    job = stored_job(status=RUNNING | {"startTime": NOW - timedelta(days=1)}, suspend=True, activeDeadlineSeconds=1)
    coordinator = pod(job, "coordinator", {"exitCode": 0, "message": TRAINED}, sidecar=True)
    seen = Observed(job, [coordinator, trainer := pod(job, "trainer-0", {"exitCode": 1})], NOW)
    status = next_status(seen)
    assert (status.phase, status.step) == ("Complete", 100)
    assert cleanup_for(seen, status) == ([coordinator], [trainer])


def test_a_command_that_trained_nothing_is_no_success():
    job = stored_job(status=RUNNING, backoffLimit=0)
    status = next_status(Observed(job, [pod(job, "coordinator", {"exitCode": 0}), pod(job, "trainer-0")], NOW))
    assert status.phase == "Failed"


def test_no_attempt_begins_while_an_old_pod_may_write():
    job = stored_job(status={"phase": "Restarting", "attempt": 2})
    stuck = Observed(job, [pod(job, "trainer-0", deleted=True)], NOW)
    assert not should_launch(stuck)
    assert next_status(stuck).condition("Running").reason == "WaitingForOldPods"
    assert should_launch(Observed(job, [pod(job, "trainer-0", {"exitCode": 143}, deleted=True)], NOW))


def test_backoff_doubles_up_to_six_minutes():
    assert [backoff(restarts).seconds for restarts in (1, 2, 3, 7, 2**31)] == [10, 20, 40, 360, 360]


def test_last_words_fit_a_termination_message():
    for text in ("\x00" * 9000, "语" * 9000, '"' * 9000, "\udc80"):
        assert len(LastWords.of(Standing(), JobError(text)).model_dump_json().encode()) < 4096


def test_the_active_deadline_stands_still_in_a_queue():
    def after(minutes, status, is_queued):
        job = stored_job(status=status, activeDeadlineSeconds=600)
        pods = [pod(job, "coordinator"), pod(job, "trainer-0")]
        pods[0].spec["schedulingGates"] = [{"name": "queue"}] * is_queued
        return next_status(Observed(job, pods, NOW + timedelta(minutes=minutes))).model_dump()

    status = RUNNING | {"startTime": NOW}
    timeline = [(4, True, "Queued"), (50, True, "Queued"), (60, False, "Running"), (65, False, "Running")]
    for minutes, is_queued, phase in [*timeline, (66, False, "Failed")]:
        status = after(minutes, status, is_queued)
        assert status["phase"] == phase
