"""Specs and samples for tests that call the product's parts directly."""

from pathlib import Path

import numpy as np

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.samples import Group, Sample

EXAMPLES = sorted(path for path in Path(__file__).parents[1].glob("examples/*/*.yaml") if "RLHFJob" in path.read_text())


def merged(base, changes):
    """Sections are merged one level deep."""
    return base | {
        name: base.get(name, {}) | value if isinstance(value, dict) else value for name, value in changes.items()
    }


def spec(actor="org/actor", **changes):
    base = {
        "algorithm": {"name": "grpo"},
        "models": {"actor": {"path": actor}},
        "data": {"path": "prompts.jsonl"},
        "rewards": [{"type": "python", "function": "rewards.py:score"}],
    }
    return JobSpec.model_validate(merged(base, changes))


def sample(ids=(5, 6), member=0, **fields):
    arrays = {name: np.array(value, np.float32) for name, value in fields.items() if isinstance(value, tuple)}
    base = {"weight_version": 0, "logprobs": np.zeros(len(ids), np.float32), "stopped": True}
    return Sample(member=member, completion_ids=np.array(ids, np.int32), **base | fields | arrays)


def group(samples=(), index=0, prompt=(0, 4, 5)):
    return Group(index, index, np.array(prompt, np.int32), samples=list(samples))
