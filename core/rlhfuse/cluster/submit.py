"""`rlhfuse submit`: a manifest and the files beside it, as objects in a cluster."""

import io
import sys
from dataclasses import replace

from ruamel.yaml import YAML

from rlhfuse.cluster.kubectl import Kubectl, Object, owned_by
from rlhfuse.cluster.names import GROUP, PLURAL
from rlhfuse.errors import JobError
from rlhfuse.spec.job import RLHFJob

# Server-side, because a client-side apply keeps a copy in an annotation, which holds a quarter of a ConfigMap.
# Forced, so that a manifest wins over an earlier `kubectl patch`, as it does on the client's side.
_APPLY = ("apply", "--server-side", "--force-conflicts", "--filename=-")
_OPERATOR_SECONDS = 5


def print_objects(job: RLHFJob, config_map: Object | None, namespace: str | None) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.version = (1, 1)  # as kubectl reads it: a label such as "yes" must be quoted
    namespace = namespace or job.metadata.namespace
    for document in filter(None, [config_map, _document(job)]):
        document["metadata"] |= {"namespace": namespace} if namespace else {}
        yaml.dump(document, text := io.StringIO())
        print(text.getvalue().removeprefix("%YAML 1.1\n"), end="")  # kubectl takes a directive for a document


def submit(job: RLHFJob, config_map: Object | None, kubectl: Kubectl) -> None:
    # The job goes first: if it is refused nothing is left behind, and its files are deleted with it.
    stored = kubectl.object(*_APPLY, document=_document(job))
    name, namespace = job.metadata.name, stored["metadata"]["namespace"]
    if config_map:
        config_map["metadata"]["ownerReferences"] = owned_by(stored)
        replace(kubectl, namespace=namespace)(*_APPLY, document=config_map)
    if phase := stored.get("status", {}).get("phase"):
        print(f"{name} was already submitted, and is {phase}.")
    print(f"{name} is in the namespace {namespace}. Follow it with: kubectl get rlhfjob {name} -n {namespace} --watch")
    try:
        waiting = ("wait", "--for=jsonpath={.status.phase}", f"--timeout={_OPERATOR_SECONDS}s")
        replace(kubectl, namespace=namespace)(*waiting, f"{PLURAL}.{GROUP}/{name}")
    except JobError:
        print(f"No operator has taken it up yet. Is one running, and does it serve {namespace}?", file=sys.stderr)


def _document(job: RLHFJob) -> Object:
    document = job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if job.spec.training.max_grad_norm is None:  # the one null that differs from leaving a field out
        document["spec"]["training"]["maxGradNorm"] = None
    return document
