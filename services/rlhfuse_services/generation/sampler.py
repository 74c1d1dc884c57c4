"""Draws tokens so that a draw depends on (seed, step, group, member, position) and on nothing else.

A block of the vocabulary is drawn first, then a token inside it, each by an exponential race. That needs noise for two
square roots of the vocabulary. Rounding in the logits can change a draw only when a race is a near-tie.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlhfuse.seeds import Purpose, random_stream
from rlhfuse_services.modeling.device import upload


class Sampler:
    def __init__(self, vocabulary: int, seed: int) -> None:
        self._seed = seed
        self._width = math.isqrt(vocabulary - 1) + 1
        self._blocks = -(-vocabulary // self._width)
        self._padding = self._blocks * self._width - vocabulary

    def noise_for(self, step: int, group: int, member: int, position: int = 0) -> np.random.Generator:
        """One sample's noise, from `position` on."""
        skip = position * (self._blocks + self._width)
        return random_stream(self._seed, Purpose.TOKENS, step, group, member, skip=skip)

    def draw(self, logits: Tensor, noise: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """A token for each row, and its log-probability."""
        uniforms = np.stack([stream.random(self._blocks + self._width) for stream in noise])
        speeds = upload(-1 / np.log(uniforms), torch.float32, logits.device)
        shares = functional.pad(logits.softmax(1), (0, self._padding)).unflatten(1, (self._blocks, self._width))
        rows = torch.arange(len(logits), device=logits.device)
        block = (shares.sum(2) * speeds[:, : self._blocks]).argmax(1)
        inside = shares[rows, block]
        offset = (inside * speeds[:, self._blocks :]).argmax(1)
        return block * self._width + offset, inside[rows, offset].log()
