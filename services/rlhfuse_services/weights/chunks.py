"""Pieces of weights as gRPC messages."""

from collections.abc import Iterable, Iterator

import torch

from rlhfuse_proto.v1.weights_pb2 import WeightChunk
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.wire.codec import decode_floats, encode_floats

CHUNK_ELEMENTS = 1 << 18


def to_chunks(pieces: Iterable[Piece]) -> Iterator[WeightChunk]:
    for name, _, row, column, values in pieces:
        columns = values.shape[1]
        rows = max(1, CHUNK_ELEMENTS // columns)
        for index, block in enumerate(values.split(rows)):
            data = encode_floats(block.cpu().numpy())
            yield WeightChunk(name=name, row=row + index * rows, column=column, columns=columns, data=data)


def from_chunk(chunk: WeightChunk) -> Piece:
    return Piece(
        chunk.name, (), chunk.row, chunk.column, torch.tensor(decode_floats(chunk.data)).view(-1, chunk.columns)
    )
