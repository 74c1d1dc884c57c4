"""What migration needs from an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlhfuse_services.samples import Group

Layers = Sequence[Tensor]
"""One sequence's cache: a [token, key or value, kv head, width] for each layer."""


@dataclass(frozen=True)
class Tail:
    group: Group
    """Its unfinished samples, with the tokens that they have so far."""
    caches: Sequence[Layers] = ()
    """Of the prompt less its last token, then of each sample. With none, they are computed from the tokens."""


class CacheLayout(NamedTuple):
    token_shape: tuple[int, int, int, int]
    """[layer, key or value, kv head, width]"""
    dtype: torch.dtype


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
