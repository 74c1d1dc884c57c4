"""Kueue's pod groups, which admit all of an attempt's pods together or none."""

from rlhfuse.cluster.kubectl import Object
from rlhfuse_operator.children.templates import overlay
from rlhfuse_operator.job import Job

_KUEUE = "kueue.x-k8s.io"
_QUEUE, _PRIORITY = f"{_KUEUE}/queue-name", f"{_KUEUE}/priority-class"


def in_pod_group(job: Job, pods: dict[str, Object]) -> dict[str, Object]:
    """The queue's label may stand on the job or in any pod template; a group needs it on every pod."""
    sources = [*(pod["metadata"]["labels"] for pod in pods.values()), job.own_labels]
    chosen = {name: labels[name] for labels in sources for name in (_QUEUE, _PRIORITY) if name in labels}
    if _QUEUE not in chosen:
        return pods
    metadata = {
        "labels": chosen | {f"{_KUEUE}/pod-group-name": job.attempt_name},
        # Each attempt is a group of its own. Unless told so, Kueue holds the quota for replacements of ended pods.
        "annotations": {f"{_KUEUE}/pod-group-total-count": str(len(pods)), f"{_KUEUE}/retriable-in-group": "false"},
    }
    return {member: overlay(pod, {"metadata": metadata}) for member, pod in pods.items()}
