"""What migration needs from an engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlhfuse_services.samples import Group

Layers = Sequence[Tensor]
"""One sequence's cache: a [block, ...] for each layer."""


@dataclass(frozen=True)
class Tail:
    group: Group
    """Its unfinished samples, with the tokens that they have so far."""
    caches: Sequence[Layers] = ()
    """The group's shared blocks, then each sample's own. With none, they are computed from the tokens."""


class CacheLayout(NamedTuple):
    """Caches move only between engines whose layouts are equal."""

    block_shape: tuple[int, ...]
    """[layer, ...]"""
    dtype: torch.dtype
    block_tokens: int = 1
    kind: str = "torch"

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    def shared_blocks(self, group: Group) -> int:
        """Those that the prompt, less its last token, fills."""
        return (len(group.prompt_ids) - 1) // self.block_tokens

    def sequence_blocks(self, group: Group) -> list[int]:
        shared, cached = self.shared_blocks(group), (len(group.prompt_ids) + s.length - 1 for s in group.samples)
        return [shared, *(math.ceil(tokens / self.block_tokens) - shared for tokens in cached)]


class Lifted(NamedTuple):
    tails: Sequence[Tail]
    step: int
    weight_version: int


class Migrating(Protocol):
    @property
    def cache_layout(self) -> CacheLayout: ...

    def lift(self) -> Lifted:
        """Gives up every unfinished sample. The caches stay valid for as long as they are held."""

    def adopt(self, lifted: Lifted) -> None:
        """Goes on with each sample at its next token, and with its next random numbers."""
