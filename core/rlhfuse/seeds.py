"""Every random choice of a job has a stream of its own, so none depends on where or when another was made."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    # Part of the checkpoint format: a resumed run must draw what the unbroken one would.
    PROMPT_ORDER = 0
    TOKENS = 1
    MINI_BATCHES = 2
    VALUE_HEAD = 3
    VLLM_SEEDS = 4


def random_stream(seed: int, purpose: Purpose, *key: int, skip: int = 0) -> np.random.Generator:
    """The stream for `key`, with its first `skip` doubles already drawn."""
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))
    return np.random.Generator(bits.advance(skip))
