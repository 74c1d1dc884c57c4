"""Says which setting makes room for the work that ran out of device memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhfuse.errors import JobError

SMALLER_PASSES = "lower spec.training.microBatchTokens"
SMALLER_BATCH = "lower spec.workers.generation.maxBatchSize or spec.sampling.maxNewTokens"
SCORE_ELSEWHERE = "give scoring its own devices, with spec.workers.reward.replicas and spec.fusion.sharedScoring: false"
SPLIT_MODELS = (
    "spread the models over more devices, with spec.workers.trainer.replicas and either fullySharded or "
    "pipelineParallel, or give generation and reward their own replicas"
)


@contextmanager
def if_out_of_memory(work: str, advice: str) -> Iterator[None]:
    """Also a decorator. The innermost one speaks."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise JobError(f"out of memory {work}; {advice} ({error!s:.200})") from None
