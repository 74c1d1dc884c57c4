"""Learning-rate schedules."""

import math

from rlhfuse.spec.training import Training


def share_of_peak(training: Training, step: int) -> float:
    """Steps count from 1. Neither the first nor the last step gets a rate of 0, which would waste its samples."""
    if step <= training.warmup_steps:
        return step / training.warmup_steps
    progress = (step - 1 - training.warmup_steps) / (training.steps - training.warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        training.schedule
    ]
