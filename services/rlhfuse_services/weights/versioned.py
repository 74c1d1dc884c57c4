"""A trained model with the version of its weights: the number of steps that they have been trained for."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from rlhfuse.errors import JobError
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.pieces import Piece

Model = TypeVar("Model", bound=TokenModel, covariant=True)


class Copy(Protocol):
    """A whole model that follows the trainer's."""

    @property
    def nbytes(self) -> int: ...

    def receive(self, pieces: Iterable[Piece], version: int) -> None:
        """They come in the order of their names. After a failure the model is unusable until a whole transfer."""


@dataclass
class Version:
    name: str
    version: int = field(default=0, kw_only=True)
    is_changing: bool = field(default=False, kw_only=True)
    """The weights have begun to move on from `version`, and are not yet any other."""

    def require(self, version: int) -> None:
        if self.is_changing or version != self.version:
            state = "partly updated from" if self.is_changing else "at"
            raise JobError(f"the {self.name}'s weights are {state} version {self.version}, and {version} is needed")

    def publish(self, version: int) -> None:
        self.version, self.is_changing = version, False

    def checked(self, pieces: Iterable[Piece], shapes: Mapping[str, tuple[int, ...]], version: int) -> Iterator[Piece]:
        """Passes the pieces on, and fails unless they fill tensors of these shapes exactly once."""
        filled, seen, last = dict.fromkeys(shapes, 0), set[tuple[str, int, int]](), ""
        for piece in pieces:
            (rows, columns), shape = piece.values.shape, shapes.get(piece.name, (0,))
            fits = piece.row + rows <= shape[0] and piece.column + columns <= math.prod(shape[1:])
            if not fits or piece.name < last or (place := (piece.name, piece.row, piece.column)) in seen:
                raise JobError(f"the {self.name}'s weights have no place for {piece.name}[{piece.row}, {piece.column}]")
            seen.add(place)
            self.is_changing, last = True, piece.name
            filled[piece.name] += rows * columns
            yield piece
        if lacking := [name for name, shape in shapes.items() if filled[name] != math.prod(shape)]:
            raise JobError(f"version {version} of the {self.name}'s weights came without {', '.join(lacking[:5])}")


@dataclass
class Versioned(Version, Generic[Model]):
    model: Model

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.module.parameters())

    def at(self, version: int) -> Model:
        self.require(version)
        return self.model

    def pieces(self, version: int) -> list[Piece]:
        """By name: what this rank holds, less what another rank of its replica sends. A tied weight goes once."""
        weights = (weight for weight in self.at(version).stage.weights if not weight.is_copy)
        return sorted((piece for weight in weights for piece in weight.pieces()), key=lambda piece: piece.name)

    def receive(self, pieces: Iterable[Piece], version: int) -> None:
        """Writes in place, so it needs no second copy."""
        targets = {piece.name: piece for weight in self.model.stage.weights for piece in weight.pieces()}
        for piece in self.checked(pieces, {name: target.whole_shape for name, target in targets.items()}, version):
            piece.within(targets[piece.name].values).copy_(piece.values)
        self.publish(version)
