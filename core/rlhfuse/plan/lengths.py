"""Steps to simulate, in the shape that a manifest asks for."""

import json
import math
from collections.abc import Sequence

import numpy as np

from rlhfuse.data.rows import Row
from rlhfuse.planning.tuning import steps_to_simulate
from rlhfuse.planning.work import Part
from rlhfuse.spec.job import JobSpec

_CHARACTERS_PER_TOKEN = 4


def reshaped(steps: Sequence[Sequence[Part]], spec: JobSpec) -> list[list[Part]]:
    """Recorded steps as they are where they have the manifest's shape, and drawn from them where not."""
    groups, size, longest = spec.training.prompts_per_step, spec.algorithm.group_size, spec.sampling.max_new_tokens
    random, pool = np.random.default_rng(0), [part for step in steps for part in step]
    if any(len(step) < groups for step in steps):
        steps = [[pool[i] for i in random.integers(len(pool), size=groups)] for _ in range(steps_to_simulate(spec))]

    def members(part: Part) -> dict[int, int]:
        lengths = list(part.lengths.values())
        lengths = lengths if len(lengths) == size else random.choice(lengths, size).tolist()
        return {member: min(length, longest) for member, length in enumerate(lengths)}

    return [[Part(i, part.prompt, members(part)) for i, part in enumerate(step[:groups])] for step in steps]


def log_normal(spec: JobSpec, prompts: Sequence[int], median: float, sigma: float = 1.0) -> list[list[Part]]:
    random, size = np.random.default_rng(0), spec.algorithm.group_size

    def group(index: int) -> Part:
        lengths = random.lognormal(math.log(median), sigma, size).clip(1, spec.sampling.max_new_tokens)
        return Part(index, int(random.choice(prompts)), dict(enumerate(lengths.astype(int).tolist())))

    return [list(map(group, range(spec.training.prompts_per_step))) for _ in range(steps_to_simulate(spec))]


def prompt_lengths(rows: Sequence[Row]) -> list[int]:
    """Guessed, as planning loads no tokenizer."""
    some = rows[:: 1 + len(rows) // 1000]
    return [1 + len(json.dumps(row.prompt, ensure_ascii=False)) // _CHARACTERS_PER_TOKEN for row in some]
