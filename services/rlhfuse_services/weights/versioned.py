"""A trained model with the version of its weights: the number of steps that they have been trained for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from rlhfuse.errors import JobError
from rlhfuse_proto.v1.weights_pb2 import WeightChunk
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.wire.codec import decode_floats, encode_floats

Model = TypeVar("Model", bound=TokenModel, covariant=True)

CHUNK_ELEMENTS = 1 << 18


@dataclass
class Versioned(Generic[Model]):
    name: str
    model: Model
    version: int = 0
    is_changing: bool = False
    """The weights have begun to move on from `version`, and are not yet any other."""

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.module.parameters())

    def at(self, version: int) -> Model:
        if self.is_changing or version != self.version:
            state = "partly updated from" if self.is_changing else "at"
            raise JobError(f"the {self.name}'s weights are {state} version {self.version}, and {version} is needed")
        return self.model

    def publish(self, version: int) -> None:
        self.version, self.is_changing = version, False

    def send(self, version: int) -> Iterator[WeightChunk]:
        """What this rank holds, less what another rank of its replica sends. A tied weight goes once."""
        for weight in self.at(version).stage.weights:
            for piece in () if weight.is_copy else weight.pieces():
                columns = piece.values.shape[1]
                rows = max(1, CHUNK_ELEMENTS // columns)
                for index, block in enumerate(piece.values.split(rows)):
                    place = {"row": piece.row + index * rows, "column": piece.column, "columns": columns}
                    yield WeightChunk(name=piece.name, **place, data=encode_floats(block.cpu().numpy()))

    def receive(self, chunks: Iterable[WeightChunk], version: int) -> None:
        """Writes in place, so it needs no second copy. After a failure the model is unusable until a whole transfer."""
        targets = {piece.name: piece.values for weight in self.model.stage.weights for piece in weight.pieces()}
        filled, seen = dict.fromkeys(targets, 0), set[tuple[str, int, int]]()
        for chunk in chunks:
            values = torch.tensor(decode_floats(chunk.data)).view(-1, chunk.columns)
            place = chunk.name, chunk.row, chunk.column
            target = Piece(chunk.name, (), *place[1:], values).within(targets.get(chunk.name, torch.empty(1, 0)))
            if place in seen or target.shape != values.shape:
                raise JobError(
                    f"the {self.name}'s weights have no place for {chunk.name}[{chunk.row}:, {chunk.column}:]"
                )
            self.is_changing = True
            target.copy_(values)
            filled[chunk.name] += values.numel()
            seen.add(place)
        if lacking := [name for name, target in targets.items() if filled[name] != target.numel()]:
            raise JobError(f"version {version} of the {self.name}'s weights came without {', '.join(lacking[:5])}")
        self.publish(version)
