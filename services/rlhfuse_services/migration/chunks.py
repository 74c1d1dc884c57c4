"""A group's caches as a stream of chunks. Each end works out for itself which chunk must come next."""

import math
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

    @property
    def token_bytes(self) -> int:
        return math.prod(self.layout.token_shape) * self.layout.dtype.itemsize


class _Place(NamedTuple):
    sequence: int
    tokens: slice
    label: int


def sequence_lengths(group: Group) -> list[int]:
    return [len(group.prompt_ids) - 1, *(sample.length for sample in group.samples)]


def send(tail: Tail, stamp: Stamp) -> Iterator[CacheChunk]:
    for sequence, tokens, label in _places(tail.group, stamp):
        piece = torch.stack([layer[tokens] for layer in tail.caches[sequence]], dim=1)
        data = piece.contiguous().cpu().view(torch.uint8).numpy().tobytes()
        yield CacheChunk(weight_version=stamp.weight_version, label=label, checksum=xxh3_64_intdigest(data), data=data)


def receive(chunks: Iterator[CacheChunk], group: Group, stamp: Stamp) -> list[Layers]:
    """Into host memory."""
    caches = [torch.empty(n, *stamp.layout.token_shape, dtype=stamp.layout.dtype) for n in sequence_lengths(group)]
    for sequence, tokens, label in _places(group, stamp):
        if (chunk := next(chunks, None)) is None:
            raise BadTransfer("the stream was cut short")
        if chunk.weight_version != stamp.weight_version:
            raise BadTransfer(f"the cache is of weight version {chunk.weight_version}, not {stamp.weight_version}")
        if chunk.label != label:
            raise BadTransfer("a chunk is of another step, sample, place or layout")
        data, target = chunk.data, caches[sequence][tokens].view(torch.uint8).numpy().data.cast("B")
        if len(data) != len(target) or xxh3_64_intdigest(data) != chunk.checksum:
            raise BadTransfer("a chunk is damaged")
        target[:] = data
    return [cache.unbind(1) for cache in caches]


def _places(group: Group, stamp: Stamp) -> Iterator[_Place]:
    at_once = max(1, CHUNK_BYTES // stamp.token_bytes)
    owners = [(None, b""), *((sample.member, sample.completion_ids.tobytes()) for sample in group.samples)]
    for sequence, (length, (member, ids)) in enumerate(zip(sequence_lengths(group), owners, strict=True)):
        whose = repr((stamp.step, stamp.layout, group.index, member)).encode()
        identity = xxh3_64_intdigest(whose + group.prompt_ids.tobytes() + ids)
        for start in range(0, length, at_once):
            yield _Place(sequence, slice(start, start + at_once), xxh3_64_intdigest(b"%d" % start, identity))
