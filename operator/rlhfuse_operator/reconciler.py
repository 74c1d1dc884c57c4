"""One pass over a job: observe it, launch what is due, write the status once, then clear away what it has done with."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from rlhfuse_operator.api import Api, Refusal
from rlhfuse_operator.decisions.cleanup import cleanup_for
from rlhfuse_operator.decisions.conditions import Event, event_for
from rlhfuse_operator.decisions.diagnosis import why_waiting
from rlhfuse_operator.decisions.lifecycle import next_status, should_launch
from rlhfuse_operator.decisions.observed import Cause, Observed
from rlhfuse_operator.decisions.timing import POLL_SECONDS, RESYNC_SECONDS, expiry, seconds_to_next_look
from rlhfuse_operator.job import JOB_LABEL, UID_LABEL, Job, JobKey
from rlhfuse_operator.launch import launch, repair_network
from rlhfuse_operator.pod import Pod
from rlhfuse_operator.progress import ask_standing
from rlhfuse_operator.settings import Settings

log = logging.getLogger(__name__)

# A volume's first mount often fails and then works, as when a ConfigMap is a moment behind its job.
_TIME_TO_SETTLE = timedelta(seconds=4)


class Every:
    """Lets each job do something at most once in a period."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.last: dict[JobKey, float] = {}

    def is_due(self, key: JobKey) -> bool:
        now = time.monotonic()
        if is_due := now - self.last.setdefault(key, now) >= self._seconds:
            self.last[key] = now
        return is_due


class Reconciler:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        self._polls, self._repairs = Every(POLL_SECONDS), Every(RESYNC_SECONDS)

    async def __call__(self, key: JobKey) -> float | None:
        """Seconds until the job needs another pass, if it does."""
        seen = await asyncio.to_thread(self._observe, key)
        if seen is None:
            for every in (self._polls, self._repairs):
                every.last.pop(key, None)
            return None
        pod = seen.coordinator
        if pod and pod.has_started and not pod.ending and "podIP" in pod.status and self._polls.is_due(key):
            seen = replace(seen, standing=await ask_standing(pod.status["podIP"]))
        return await asyncio.to_thread(self._act, key, seen)

    def _observe(self, key: JobKey) -> Observed | None:
        stored = self._api.get("RLHFJob", *key)
        if not stored or "deletionTimestamp" in stored["metadata"]:
            return None
        pods = [Pod(pod) for pod in self._api.pods(key.namespace, f"{JOB_LABEL}={key.name},{UID_LABEL}")]
        seen = Observed(Job(stored), pods, datetime.now(UTC).replace(microsecond=0))
        return replace(seen, obstacle=self._complaint(seen)) if seen.job.status.phase == "Starting" else seen

    def _complaint(self, seen: Observed) -> Cause | None:
        """A kubelet that cannot mount a volume or make a sandbox says so only in an Event."""
        began = seen.job.status.attempt_start_time
        stuck = next((pod for pod in seen.current if pod.is_scheduled and not pod.has_logs), None)
        if not stuck or not began or seen.now < began + _TIME_TO_SETTLE or why_waiting([stuck]):
            return None
        events = [each for each in self._api.warnings_about(stuck.metadata) if each["reason"] != "FailedScheduling"]
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return Cause(latest["reason"], f"pod {stuck.name}: {latest.get('message', '')}") if latest else None

    def _act(self, key: JobKey, seen: Observed) -> float | None:
        if should_launch(seen):
            seen = launch(seen, self._api, self._settings)
        job, status = seen.job, next_status(seen)
        # Before any pod is touched: after a crash in between, our own doing would pass for a pod's failure.
        if status != job.status:
            stored = self._api.replace_status(job.stored, status.model_dump(mode="json", exclude_none=True))
            if not stored:
                return 0
            if event := event_for(job.status, status):
                self._announce(job, event, seen.now)
            seen = replace(seen, job=Job(stored))

        cleanup = cleanup_for(seen, status)
        for pod in cleanup.to_stop:
            self._api.patch("Pod", pod.metadata, {"spec": {"activeDeadlineSeconds": 1}})
        for pod in cleanup.to_delete:
            self._api.delete("Pod", pod.metadata)
        if (expires := expiry(seen)) and seen.now >= expires:
            self._api.delete("RLHFJob", job.stored["metadata"])
        elif status.pods_created and not status.is_finished and self._repairs.is_due(key):
            repair_network(job, self._api, self._settings)
        return seconds_to_next_look(seen)

    def _announce(self, job: Job, event: Event, now: datetime) -> None:
        log.info("%s/%s: %s", job.namespace, job.name, event.reason)
        subject = {name: job.stored[name] for name in ("apiVersion", "kind")}
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{job.name}-", "namespace": job.namespace},
            "involvedObject": subject | {"namespace": job.namespace, "name": job.name, "uid": job.uid},
            "source": {"component": "rlhfuse-operator"},
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), now.isoformat()),
            **event._asdict(),
        }
        with contextlib.suppress(Refusal):  # the status holds the same, and freeing the pods matters more
            self._api.create(body)
