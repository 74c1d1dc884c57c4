"""A group's caches as a stream of chunks. Each end works out for itself which chunk must come next."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from rlhfuse_proto.v1.migration_pb2 import CacheChunk
from rlhfuse_services.migration.tail import CacheLayout, Layers, Tail
from rlhfuse_services.samples import Group

CHUNK_BYTES = 1 << 20


class BadTransfer(Exception):
    pass


class Stamp(NamedTuple):
    """What a cache depends on, besides its tokens."""

    step: int
    weight_version: int
    layout: CacheLayout


class _Place(NamedTuple):
    sequence: int
    blocks: slice
    label: int


def send(tail: Tail, stamp: Stamp) -> Iterator[CacheChunk]:
    if not tail.caches:
        yield CacheChunk(is_absent=True)
        return
    for sequence, blocks, label in _places(tail.group, stamp):
        piece = torch.stack([layer[blocks] for layer in tail.caches[sequence]], dim=1)
        data = piece.contiguous().cpu().view(torch.uint8).numpy().tobytes()
        yield CacheChunk(weight_version=stamp.weight_version, label=label, checksum=xxh3_64_intdigest(data), data=data)


def receive(chunks: Iterator[CacheChunk], group: Group, stamp: Stamp) -> list[Layers]:
    """Into host memory. There are none of a group that had some token not computed."""
    layout = stamp.layout
    caches = [torch.empty(blocks, *layout.block_shape, dtype=layout.dtype) for blocks in layout.sequence_blocks(group)]
    for sequence, blocks, label in _places(group, stamp):
        if (chunk := next(chunks, None)) is None:
            raise BadTransfer("the stream was cut short")
        if chunk.is_absent:
            return []
        if chunk.weight_version != stamp.weight_version:
            raise BadTransfer(f"the cache is of weight version {chunk.weight_version}, not {stamp.weight_version}")
        if chunk.label != label:
            raise BadTransfer("a chunk is of another step, sample, place or layout")
        data, target = chunk.data, caches[sequence][blocks].view(torch.uint8).numpy().data.cast("B")
        if len(data) != len(target) or xxh3_64_intdigest(data) != chunk.checksum:
            raise BadTransfer("a chunk is damaged")
        target[:] = data
    return [cache.unbind(1) for cache in caches]


def _places(group: Group, stamp: Stamp) -> Iterator[_Place]:
    at_once = max(1, CHUNK_BYTES // stamp.layout.block_bytes)
    owners = [(None, b""), *((sample.member, sample.completion_ids.tobytes()) for sample in group.samples)]
    for sequence, (length, (member, ids)) in enumerate(zip(stamp.layout.sequence_blocks(group), owners, strict=True)):
        whose = repr((stamp.step, stamp.layout, group.index, member)).encode()
        identity = xxh3_64_intdigest(whose + group.prompt_ids.tobytes() + ids)
        for start in range(0, length, at_once):
            yield _Place(sequence, slice(start, start + at_once), xxh3_64_intdigest(b"%d" % start, identity))
