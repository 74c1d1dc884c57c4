"""Runs a stage over prefixes and samples that lie end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rlhfuse.planning.batching import cut_by_budget
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.packed_attention import PackedAttention, Prefix, Segment
from rlhfuse_services.samples import Group, Sample, TokenIds


class Tokens(NamedTuple):
    ids: TokenIds
    segment: Segment

    @classmethod
    def of_prefix(cls, group: Group, prefix: Prefix) -> "Tokens":
        return cls(group.prompt_ids[:-1], Segment(prefix.length, record=prefix))

    @classmethod
    def of_sample(cls, group: Group, sample: Sample, prefix: Prefix, record: Prefix | None = None) -> "Tokens":
        ids = np.append(group.prompt_ids[-1], sample.completion_ids[:-1])
        return cls(ids, Segment(sample.length, after=prefix, record=record))


def prefix_length(group: Group) -> int:
    return len(group.prompt_ids) - 1


def run_pack(model: TokenModel, pack: Sequence[Tokens], received: Tensor | None = None) -> Tensor:
    segments = [segment for _, segment in pack if segment.length]
    positions = np.concatenate([np.arange(segment.start, segment.start + segment.length) for segment in segments])
    token_ids = model.device.tensor(np.concatenate([ids for ids, _ in pack]))
    attention = PackedAttention(segments, model.stage.layers.start, may_fuse=model.device.is_tuned)
    return model.stage.hidden_states(token_ids, model.device.tensor(positions), attention, received)


def compute_caches(
    model: TokenModel, groups: Sequence[Group], budget: int
) -> Iterator[tuple[Group, Sample | None, list[Tensor]]]:
    """The keys and values of each group's prefix, and of the segment of each sample that has begun."""
    for wave in cut_by_budget(groups, prefix_length, budget):
        prefixes = [(group, Prefix(prefix_length(group))) for group in wave]
        if any(prefix.length for _, prefix in prefixes):
            run_pack(model, [Tokens.of_prefix(*pair) for pair in prefixes])
        yield from ((group, None, prefix.layers) for group, prefix in prefixes)
        members = [(group, prefix, s) for group, prefix in prefixes for s in group.samples if s.length]
        for pack in cut_by_budget(members, lambda member: member[2].length, budget):
            own = {sample: Prefix(sample.length) for _, _, sample in pack}
            run_pack(model, [Tokens.of_sample(group, sample, prefix, own[sample]) for group, prefix, sample in pack])
            yield from ((group, sample, own[sample].layers) for group, _, sample in pack)
