"""How a job's pods find each other, and who else may reach them."""

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import API_PORT
from rlhfuse_operator.job import UID_LABEL, Job
from rlhfuse_operator.settings import Settings


def build_network(job: Job, settings: Settings) -> list[Object]:
    head, own_pods = {"metadata": job.child_metadata(job.stem)}, {UID_LABEL: job.uid}
    headless = {"clusterIP": "None", "selector": own_pods, "publishNotReadyAddresses": True}
    service = head | {"apiVersion": "v1", "kind": "Service", "spec": headless}
    if not settings.network_policy:
        return [service]
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.operator_namespace}},
        "podSelector": {"matchLabels": settings.operator_labels},
    }
    rules = {
        "podSelector": {"matchLabels": own_pods},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": {"matchLabels": own_pods}}]},  # torch.distributed picks its ports freely
            {"from": [operator], "ports": [{"protocol": "TCP", "port": API_PORT}]},
        ],
    }
    return [service, head | {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "spec": rules}]
