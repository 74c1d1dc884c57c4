"""The distribution that a manifest samples from. Sampler, reference and trainer all take it from here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhfuse.spec.training import Sampling

_NUCLEUS_GUESS = 256


def shape_logits(logits: Tensor, sampling: Sampling, sampled: Tensor | None = None, sorts_all: bool = False) -> Tensor:
    """Applies temperature, top-k and top-p to [rows, vocabulary].

    A `sampled` token is never cut: other weights than those that drew it may rank it just outside.
    `sorts_all` finds the same nucleus with more arithmetic, but without the host reading any value.
    """
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k is None and sampling.top_p == 1:
        return logits
    is_cut = logits < _lowest_kept(logits.detach(), sampling, sorts_all)
    if sampled is not None:
        is_cut.scatter_(1, sampled[:, None], False)
    return logits.masked_fill(is_cut, -torch.inf)


class _PickedLogprobs(torch.autograd.Function):
    """The backward pass works in the one tensor that was kept, where autograd would make two more of its size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, picks: Tensor) -> Tensor:
        logprobs = logits.log_softmax(1)
        ctx.save_for_backward(logprobs, picks)
        return logprobs.gather(1, picks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logprobs, picks = ctx.saved_tensors
        return logprobs.exp_().mul_(-gradient).scatter_add_(1, picks, gradient), None


def picked_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    apply: Callable[..., Tensor] = _PickedLogprobs.apply
    return apply(logits, token_ids[:, None]).squeeze(1)


def _lowest_kept(logits: Tensor, sampling: Sampling, sorts_all: bool) -> Tensor:
    vocabulary = logits.shape[1]
    if sampling.top_k is not None:
        best = logits.topk(min(sampling.top_k, vocabulary)).values
        return best[:, -1:] if sampling.top_p == 1 else _nucleus_edge(best, best.softmax(1), sampling.top_p)
    if sorts_all:
        best = logits.sort(descending=True).values
        return _nucleus_edge(best, best.softmax(1), sampling.top_p)
    # Sorting the whole vocabulary is slow, and most rows' nucleus lies within their first few tokens.
    total = logits.logsumexp(1, keepdim=True)
    edges = torch.empty_like(total)
    rows = torch.arange(len(logits), device=logits.device)
    count = _NUCLEUS_GUESS
    while len(rows):
        best = logits[rows].topk(min(count, vocabulary)).values
        shares = (best - total[rows]).exp()
        edges[rows] = _nucleus_edge(best, shares, sampling.top_p)
        rows = rows[shares.sum(1) < sampling.top_p] if count < vocabulary else rows[:0]
        count *= 16
    return edges


def _nucleus_edge(descending: Tensor, shares: Tensor, top_p: float) -> Tensor:
    last = (shares.cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=descending.shape[1] - 1)
    return descending.gather(1, last)
