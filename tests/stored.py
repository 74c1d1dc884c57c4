"""An RLHFJob as the API server would hand it to the operator."""

from making import merged
from rlhfuse_operator.job import Job

SPEC = {
    "algorithm": {"name": "grpo"},
    "models": {"actor": {"path": "org/model"}},
    "data": {"path": "prompts.jsonl"},
    "rewards": [{"type": "python", "function": "rewards.py:score"}],
}


def manifest(changes, name="job"):
    head = {"apiVersion": "rlhfuse.io/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name}}
    return head | {"spec": merged(SPEC, changes)}


def stored_job(status=None, **changes):
    document = manifest(changes)
    document["metadata"] |= {"namespace": "team", "uid": "0123456789", "generation": 1}
    return Job(document | {"status": status or {}})
