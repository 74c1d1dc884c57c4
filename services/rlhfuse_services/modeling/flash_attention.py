"""A whole pack's attention in one call of the variable-length FlashAttention kernel that torch ships.

It calls the operators beneath `torch.nn.attention.varlen`, whose arguments differ between the versions of torch that
we support, and which would keep a copy of the prompt's keys and values for each sample until the backward pass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from rlhfuse_services.modeling.attention import LayerRule
from rlhfuse_services.modeling.device import upload

_WIDTHS = (*range(8, 193, 8), 256)  # between these two ranges, some GPUs have no backward kernel


class Sequences(NamedTuple):
    """The kernel lines up a sequence's last query with its last key, so keys beyond the queries' are its prefix."""

    key_rows: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Sequence[int], key_rows: Sequence[np.ndarray], place: torch.device) -> "Sequences":
        """For each sequence: how many queries it has, and the rows of the keys and values that they see."""
        keys = [len(rows) for rows in key_rows]
        query_bounds, key_bounds = (upload(np.cumsum([0, *counts]), torch.int32, place) for counts in (queries, keys))
        rows = upload(np.concatenate(key_rows), torch.int64, place)
        # These are only bounds. At 1 the kernel takes a path meant for decoding, which regroups the heads.
        return cls(rows, query_bounds, key_bounds, max(2, *queries), max(2, *keys))

    def gather(self, keys_values: Tensor) -> list[Tensor]:
        return [half.index_select(0, self.key_rows) for half in keys_values.unbind(1)]


def accepts(queries: Tensor, layer: LayerRule) -> bool:
    fits = queries.dtype is torch.bfloat16 and queries.shape[2] in _WIDTHS and not layer.softcap
    return fits and _has_kernel(queries.device)


@cache
def _has_kernel(place: torch.device) -> bool:
    probe = torch.empty(1, 1, 8, 64, dtype=torch.bfloat16, device=place)
    question = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, True, False)
    return torch.version.hip is None and torch.backends.cuda.can_use_flash_attention(question)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys_values: Tensor, sequences: Sequences, layer: LayerRule) -> Tensor:
        dropout, is_causal, behind = 0.0, not layer.window, layer.window - 1 if layer.window else -1
        ctx.sequences, ctx.settings = sequences, (*sequences[1:], dropout, is_causal)
        ctx.options = {"scale": layer.scale, "window_size_left": behind, "window_size_right": 0}
        outputs, log_totals, random_state, unused, _ = torch.ops.aten._flash_attention_forward(
            queries, *sequences.gather(keys_values), *ctx.settings, return_debug_mask=False, **ctx.options
        )
        ctx.random_state = random_state, unused
        ctx.save_for_backward(queries, keys_values, outputs, log_totals)
        return cast(Tensor, outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, keys_values, *results = ctx.saved_tensors
        tensors = (gradient.contiguous(), queries, *ctx.sequences.gather(keys_values), *results)
        of_queries, *of_gathered = torch.ops.aten._flash_attention_backward(
            *tensors, *ctx.settings, *ctx.random_state, **ctx.options
        )
        summed = torch.zeros_like(keys_values, dtype=torch.float32)  # a prompt's rows get a term from each sample
        summed.index_add_(0, ctx.sequences.key_rows, torch.stack(of_gathered, dim=1).float())
        return of_queries, summed.to(keys_values.dtype), None, None


def attend(queries: Tensor, keys_values: Tensor, sequences: Sequences, layer: LayerRule) -> Tensor:
    apply: Callable[..., Tensor] = _Flash.apply
    return apply(queries.contiguous(), keys_values, sequences, layer)
