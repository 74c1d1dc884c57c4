"""Prints the chart's CRD."""

import json
import sys

from ruamel.yaml import YAML

from rlhfuse.cluster.names import GROUP, PLURAL, VERSION
from rlhfuse.spec.job import RLHFJob
from rlhfuse_operator.crd.rules import object_rules
from rlhfuse_operator.crd.schema import VALIDATIONS, schema_of
from rlhfuse_operator.status import JobStatus

COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Step", "type": "integer", "jsonPath": ".status.step"},
    {"name": "Of", "type": "integer", "jsonPath": ".spec.training.steps"},
    {"name": "Reward", "type": "number", "jsonPath": ".status.reward"},
    {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Reason", "type": "string", "priority": 1, "jsonPath": '.status.conditions[?(@.type=="Running")].reason'},
]

status = schema_of(JobStatus, with_defaults=False) | {"description": "What the operator has seen of the job."}
schema = {
    "description": "A language model to train from feedback, and the pods to train it in.",
    "type": "object",
    "required": ["spec"],
    "properties": {"spec": schema_of(RLHFJob)["properties"]["spec"], "status": status},
    VALIDATIONS: object_rules(),
}
version = {"name": VERSION, "served": True, "storage": True, "subresources": {"status": {}}}
definition = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    # Deleting a CRD deletes every job.
    "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "RLHFJob", "plural": PLURAL, "singular": "rlhfjob", "shortNames": ["rlhf"]},
        "versions": [version | {"additionalPrinterColumns": COLUMNS, "schema": {"openAPIV3Schema": schema}}],
    },
}
yaml = YAML()
yaml.width = 120
print("# Generated from core/rlhfuse/spec by `make generate`.")
yaml.dump(json.loads(json.dumps(definition)), sys.stdout)  # through JSON, so that shared rules do not become anchors
