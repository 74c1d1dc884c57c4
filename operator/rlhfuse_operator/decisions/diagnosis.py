"""Puts into words why a pod has ended, or has not started."""

import signal
from collections.abc import Sequence

from rlhfuse.cluster.kubectl import Object
from rlhfuse.redaction import printable
from rlhfuse.spec.pods import MAIN_CONTAINER
from rlhfuse_operator.decisions.observed import Cause, Retry
from rlhfuse_operator.job import COORDINATOR
from rlhfuse_operator.pod import Pod

_IMAGE_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
_SIGNALLED = {128 + number: number.name for number in signal.Signals}


def why_ended(pod: Pod) -> Cause | None:
    name, status = f"pod {pod.name}", pod.status
    if status.get("reason") == "Evicted":  # the pod's own use of memory or disk may be why, so it is no free retry
        return Cause("Evicted", f"{name} was evicted: {status.get('message', '')}")
    for kind in ("DisruptionTarget", "TerminationTarget"):  # Kubernetes' and Kueue's
        if (mark := pod.condition(kind)).get("status") == "True" and (pod.is_deleted or pod.is_over):
            return Cause("Preempted", f"{name} was pre-empted: {mark.get('message', mark.get('reason'))}", Retry.FREE)
    if pod.is_deleted:
        return deletion(pod.name)
    if (words := pod.last_words) and words.error:
        if words.is_users_error:
            return Cause("InvalidJob", words.error, Retry.NEVER)
        return Cause("TrainingFailed", f"{name}: {words.error}")
    if pod.is_over and status.get("reason"):
        return Cause(status["reason"], f"{name}: {status.get('message', '')}")
    if pod.ending:
        return _exit(pod, MAIN_CONTAINER, pod.ending)
    for container in pod.containers if pod.is_over else []:
        if (ending := container["state"].get("terminated", {})).get("exitCode"):
            return _exit(pod, container["name"], ending)
    return Cause("PodFailed", f"{name} has ended") if pod.is_over else None


def deletion(pod_name: str) -> Cause:
    return Cause("PodDeleted", f"pod {pod_name} was deleted")


def _exit(pod: Pod, container: str, ending: Object) -> Cause:
    name = f"pod {pod.name}" if container == MAIN_CONTAINER else f"container {container} of pod {pod.name}"
    code = ending["exitCode"]
    if ending.get("reason") == "OOMKilled":
        field = "spec.coordinator" if pod.role == COORDINATOR else f"spec.workers.{pod.role}"
        return Cause("OOMKilled", f"{name} ran out of memory (OOMKilled); raise {field}.resources")
    if code in _SIGNALLED:
        return Cause("PodFailed", f"{name} was killed by {_SIGNALLED[code]} (exit code {code})")
    # The last line alone: it names a missing program or module, and the rest of a log is not for the status.
    last_line = ending.get("message", "").strip().rpartition("\n")[2]
    return Cause("PodFailed", f"{name} exited with code {code}" + (f": {printable(last_line):.400}" * bool(last_line)))


def why_waiting(pods: Sequence[Pod]) -> Cause | None:
    """What holds up the first pod that is in trouble. None while all are on their way."""
    for pod in pods:
        for container in pod.containers:
            waiting = container["state"].get("waiting", {})
            if (reason := waiting.get("reason")) and reason not in _ON_ITS_WAY:
                kind = "ImagePullFailed" if reason in _IMAGE_TROUBLE else reason
                return Cause(kind, f"pod {pod.name}: {reason}: {waiting.get('message', container['image'])}")
    # The coordinator comes last: where it must share a trainer's node, its own message would hide the trainer's.
    for pod in sorted(pods, key=lambda pod: (pod.role == COORDINATOR, pod.role != "trainer")):
        if (scheduling := pod.condition("PodScheduled")).get("reason") == "Unschedulable":
            return Cause("Unschedulable", f"pod {pod.name} is Unschedulable: {scheduling.get('message', '')}")
    return None
