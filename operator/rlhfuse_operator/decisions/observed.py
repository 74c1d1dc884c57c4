"""What one reconcile has seen."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cached_property

from rlhfuse.cluster.report import Standing
from rlhfuse.redaction import printable
from rlhfuse_operator.job import COORDINATOR, Job
from rlhfuse_operator.pod import Pod
from rlhfuse_operator.status import Output

_UNREACHABLE = "WorkerUnreachable"


class Retry(Enum):
    COUNTED = auto()
    FREE = auto()
    NEVER = auto()


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str
    retry: Retry = Retry.COUNTED


@dataclass(frozen=True)
class Observed:
    job: Job
    pods: list[Pod]
    """Of all attempts, and of any earlier job of the same name."""
    now: datetime
    obstacle: Cause | None = None
    """A refusal by the API server, or a kubelet's complaint about a pod that has not started."""
    output: Output | None = None
    """Set when this reconcile has created the last of the attempt's pods."""
    standing: Standing | None = None

    @cached_property
    def own(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.job_uid == self.job.uid]

    @cached_property
    def current(self) -> list[Pod]:
        return [pod for pod in self.own if pod.is_of(self.job.status.attempt)]

    @property
    def coordinator(self) -> Pod | None:
        return next((pod for pod in self.current if pod.role == COORDINATOR), None)

    @property
    def lingering(self) -> Pod | None:
        """An earlier pod that may still write the run's folder."""
        current = {pod.name for pod in self.current}
        return next((pod for pod in self.pods if pod.name not in current and not pod.is_over), None)

    @property
    def unreachable(self) -> Cause | None:
        """A worker that the coordinator cannot connect to. Between polls, the status remembers it."""
        if not self.standing:
            running = self.job.status.condition("Running")
            return Cause(_UNREACHABLE, running.message) if running and running.reason == _UNREACHABLE else None
        if not self.standing.unreachable:
            return None
        trouble = printable(self.standing.unreachable)
        return Cause(_UNREACHABLE, f"the coordinator cannot reach {trouble}; check DNS and egress policies")

    @property
    def is_backing_off(self) -> bool:
        return self.job.status.retry_time is not None and self.now < self.job.status.retry_time
