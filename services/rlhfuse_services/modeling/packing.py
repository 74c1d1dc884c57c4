"""Runs a model over groups of samples with no padding, each prompt once, and a bounded number of tokens at a time.

A prompt less its last token is a prefix. Each sample's segment starts with that last token, so the segment has exactly
one hidden state for each completion token, and needs only keys and values from the prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhfuse.planning.batching import cut_by_budget
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.packed_attention import PackedAttention, Prefix, Segment
from rlhfuse_services.samples import Group, PerToken, Sample, TokenIds


@dataclass(frozen=True)
class Pack:
    """A micro-batch after its forward pass. It has a row for each completion token, sample after sample."""

    samples: list[Sample]
    hidden: Tensor
    next_ids: Tensor


def prefix_length(group: Group) -> int:
    return len(group.prompt_ids) - 1


def _compute_prefixes(model: TokenModel, groups: Sequence[Group]) -> list[Prefix]:
    prefixes = [Prefix(prefix_length(group)) for group in groups]
    if segments := [Segment(prefix.length, record=prefix) for prefix in prefixes if prefix.length]:
        _forward(model, [group.prompt_ids[:-1] for group in groups], segments)
    return prefixes


def compute_caches(
    model: TokenModel, groups: Sequence[Group], budget: int
) -> Iterator[tuple[Group, Sample | None, list[Tensor]]]:
    """The keys and values of each group's prefix, and of the segment of each sample that has begun."""
    for wave in cut_by_budget(groups, prefix_length, budget):
        prefixes = list(zip(wave, _compute_prefixes(model, wave), strict=True))
        yield from ((group, None, prefix.layers) for group, prefix in prefixes)
        members = [(group, prefix, s) for group, prefix in prefixes for s in group.samples if s.length]
        for pack in cut_by_budget(members, lambda member: member[2].length, budget):
            own = {sample: Prefix(sample.length) for _, _, sample in pack}
            segments = [Segment(sample.length, after=prefix, record=own[sample]) for _, prefix, sample in pack]
            _forward(model, [_inputs(group, sample) for group, _, sample in pack], segments)
            yield from ((group, sample, own[sample].layers) for group, _, sample in pack)


def forward_packs(model: TokenModel, groups: Sequence[Group], budget: int) -> Iterator[Pack]:
    """With gradients on, run each pack's backward pass before taking the next.

    The gradients that reach a prefix are then summed over its packs, and go back through the prompt in one pass.
    """
    for wave in cut_by_budget(groups, prefix_length, -(-budget // 2)):  # held through all their packs
        computed = _compute_prefixes(model, wave)
        shared = [Prefix(p.length, [t.detach().requires_grad_(t.requires_grad) for t in p.layers]) for p in computed]
        members = [(group, prefix, s) for group, prefix in zip(wave, shared, strict=True) for s in group.samples]
        for pack in cut_by_budget(members, lambda member: member[2].length, budget):
            inputs = [_inputs(group, sample) for group, _, sample in pack]
            segments = [Segment(sample.length, after=prefix) for _, prefix, sample in pack]
            samples = [sample for _, _, sample in pack]
            next_ids = model.device.tensor(np.concatenate([sample.completion_ids for sample in samples]))
            yield Pack(samples, _forward(model, inputs, segments), next_ids)
        if gradients := [layer.grad for prefix in shared for layer in prefix.layers if layer.grad is not None]:
            torch.autograd.backward([layer for prefix in computed for layer in prefix.layers], gradients)
        del computed, shared, members  # or two waves' activations would be alive at once


@torch.no_grad()
def evaluate(model: TokenModel, groups: Sequence[Group], budget: int) -> dict[Sample, PerToken]:
    results: dict[Sample, PerToken] = {}
    for pack in forward_packs(model, groups, budget):
        chunks = [
            model.token_outputs(pack.hidden[rows], pack.next_ids[rows]) for rows in model.chunks(len(pack.hidden))
        ]
        outputs = torch.cat(chunks).cpu().split([sample.length for sample in pack.samples])
        results.update(zip(pack.samples, (output.numpy() for output in outputs), strict=True))
    return results


def _inputs(group: Group, sample: Sample) -> TokenIds:
    return np.append(group.prompt_ids[-1], sample.completion_ids[:-1])


def _forward(model: TokenModel, inputs: Sequence[TokenIds], segments: Sequence[Segment]) -> Tensor:
    positions = np.concatenate([np.arange(segment.start, segment.start + segment.length) for segment in segments])
    token_ids = model.device.tensor(np.concatenate(inputs))
    return model.hidden_states(token_ids, model.device.tensor(positions), PackedAttention(segments))
