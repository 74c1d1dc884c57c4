"""What a worker and its vLLM process tell each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlhfuse.spec.training import Sampling


class Settings(NamedTuple):
    options: dict[str, Any]
    """vLLM's engine arguments."""
    sampling: Sampling
    stop_ids: Sequence[int]


class Cache(NamedTuple):
    """Each is [block, layer, tensor-parallel rank, ...]. What lies within a block is vLLM's affair."""

    shared: Tensor
    """The prompt's full blocks: one tensor for the group, which is then sent once."""
    own: Tensor
    tokens: int


class Request(NamedTuple):
    id: str
    token_ids: Sequence[int]
    max_tokens: int
    seed: int
    cache: Cache | None = None


class Output(NamedTuple):
    id: str
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    is_finished: bool
    prefilled: int
    """Tokens that were computed for it, beyond one for each that was drawn."""
