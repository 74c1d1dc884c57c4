"""The lines of a step's samples file."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import reward_names
from rlhfuse_services.coordinator.rewards import usable_value
from rlhfuse_services.samples import Group


def sample_lines(groups: Sequence[Group], spec: JobSpec) -> Iterator[str]:
    names = reward_names(spec.rewards)
    for group in groups:
        of_group = {"prompt": json.loads(group.row_json)["prompt"], "prompt_ids": group.prompt_ids.tolist()}
        for sample in group.samples:
            line: dict[str, Any] = {
                "group": group.index,
                "prompt_index": group.prompt_index,
                "member": sample.member,
                "reward": sample.reward,
                "advantage": float(sample.advantages.mean(dtype=np.float64)) if len(sample.advantages) else None,
                "rewards": dict(zip(names, map(usable_value, sample.scores), strict=True)),
                "completion": sample.completion,
                "finish_reason": "stop" if sample.stopped else "length",
                "weight_version": sample.weight_version,
                **of_group,
                "completion_ids": sample.completion_ids.tolist(),
                "logprobs": sample.logprobs.tolist(),
            }
            if failures := {name: s.failure for name, s in zip(names, sample.scores, strict=True) if s.failure}:
                line["reward_failures"] = failures
            if spec.critic:
                line |= {"values": sample.values.tolist(), "token_advantages": sample.advantages.tolist()}
            yield json.dumps(line) + "\n"
