"""An attempt's pods: rlhfuse's defaults, the chart's, the job's and the role's templates, then what is fixed."""

from functools import reduce
from typing import Any

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import NEEDS_GPU_VARIABLE
from rlhfuse.planning.topology import Role, plan_workers, ranks_per_replica
from rlhfuse.spec.pods import Pods
from rlhfuse_operator.children.gang import in_pod_group
from rlhfuse_operator.children.processes import coordinator_process, resource_variable, worker_process
from rlhfuse_operator.children.storage import with_storage
from rlhfuse_operator.children.templates import (
    as_object,
    for_main_container,
    main_container,
    overlay,
    with_shared_memory,
)
from rlhfuse_operator.job import ATTEMPT_LABEL, COORDINATOR, MEMBER_LABEL, ROLE_LABEL, Job
from rlhfuse_operator.settings import Settings

_SAFE_POD = {
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    # The sandbox is then process 1: it reaps what reward code leaves behind, and SIGTERM ends a worker at once.
    "shareProcessNamespace": True,
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
}
_SAFE_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True}


def build_pods(job: Job, settings: Settings, claim: Object, output_path: str) -> dict[str, Object]:
    """By member. The coordinator comes first."""
    shapes = {role: _shape(job, settings, role, output_path) for role in set(job.members.values())}
    # The coordinator may have to share a trainer's node, and GPU nodes are tainted.
    tolerations = {"spec": {"tolerations": shapes[Role.TRAINER]["spec"].get("tolerations", [])}}
    shapes[COORDINATOR] = overlay(shapes[COORDINATOR], tolerations)
    pods = {
        member: with_storage(overlay(shapes[role], _fixed(job, member)), job, member, claim)
        for member, role in job.members.items()
    }
    return in_pod_group(job, pods)


def _shape(job: Job, settings: Settings, role: str, output_path: str) -> Object:
    own: Pods = job.spec.coordinator if role == COORDINATOR else getattr(job.spec.workers, role)
    resources = own.resources.model_dump(exclude_none=True) if own.resources else {}
    templates = map(as_object, (settings.pod_template, job.spec.pod_template, own.pod_template))
    asked: Object = reduce(overlay, [*templates, for_main_container(resources=resources)])

    amounts = {
        f"{kind}.{name}": amount
        for kind, named in main_container(asked)["resources"].items()
        for name, amount in (named.items() if isinstance(named, dict) else ())
    }
    has_gpu = any("nvidia.com/" in name and str(amount) != "0" for name, amount in amounts.items())
    cores = next((name for name in ("limits.cpu", "requests.cpu") if name in amounts), None)
    container: dict[str, Any] = {
        "image": settings.cuda_image if has_gpu else settings.cpu_image,
        "imagePullPolicy": settings.image_pull_policy,
        "securityContext": _SAFE_CONTAINER,
        # torch counts the node's cores, and would run into the pod's quota with a thread on each.
        "env": [resource_variable("OMP_NUM_THREADS", cores)] if cores else [],
    }
    if role != COORDINATOR:
        container["env"] += [{"name": NEEDS_GPU_VARIABLE, "value": "1"}] * has_gpu
        ranks = ranks_per_replica(job.spec.workers, role)
        process = worker_process(job, ranks, ranks if has_gpu or cores else len(plan_workers(job.spec.workers)))
    else:
        process = coordinator_process(job, output_path)
        container["resources"] = {} if amounts else {"requests": {"cpu": "100m", "memory": "256Mi"}}
    return with_shared_memory(reduce(overlay, [process, {"spec": _SAFE_POD}, for_main_container(**container), asked]))


def _fixed(job: Job, member: str) -> Object:
    name = job.pod_name(member)
    labels = {ROLE_LABEL: job.members[member], MEMBER_LABEL: member, ATTEMPT_LABEL: str(job.status.attempt)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": overlay(job.child_metadata(name), {"labels": labels}),
        "spec": {"restartPolicy": "Never", "hostname": name, "subdomain": job.stem},
    }
