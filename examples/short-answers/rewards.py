"""One reward in each of the two styles that rlhfuse accepts."""

import re


def correct(solution_str: str, ground_truth: str) -> bool:
    """verl's style: one sample at a time."""
    return ground_truth.casefold() in re.findall(r"\w+", solution_str.casefold())


def brief(completion_ids: list[list[int]]) -> list[float]:
    """TRL's style: a batch at a time."""
    return [1 - len(ids) / 32 for ids in completion_ids]
