"""Where the values that a rank holds lie in the tensors of the transformers model.

Loading, checkpoints and weight sync all speak in these terms, so any layout reads what any other has written.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup


class Piece(NamedTuple):
    """A block of the tensor `name`. A vector counts as a matrix of one column."""

    name: str
    whole_shape: tuple[int, ...]
    row: int
    column: int
    values: Tensor

    def within(self, whole: Tensor) -> Tensor:
        rows, columns = self.values.shape
        return whole.view(len(whole), -1)[self.row : self.row + rows, self.column : self.column + columns]


class Band(NamedTuple):
    """Consecutive `rows` of a rank's parameter, and the place of their first element in the tensor `name`."""

    name: str
    whole_shape: tuple[int, ...]
    rows: range
    row: int = 0
    column: int = 0

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Band":
        return cls(name, tuple(shape), range(shape[0]))


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter of a rank."""

    parameter: nn.Parameter
    bands: Sequence[Band]
    holders: int = 1
    """How many ranks of a data-parallel replica hold these same values."""
    is_copy: bool = False
    """Another rank saves and sends them."""
    summed_over: Sequence[ProcessGroup] = ()
    """Ranks of the replica that each compute a part of its gradient."""

    @property
    def is_fully_sharded(self) -> bool:
        return hasattr(self.parameter, "to_local")

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's share of the parameter, or of its gradient."""
        return (tensor.to_local() if self.is_fully_sharded else tensor).detach()  # type: ignore[attr-defined]

    def pieces(self) -> Iterator[Piece]:
        return self.pieces_of(self.local(self.parameter))

    def pieces_of(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """Views of `values`, which stand for the parameter's flattened elements from `start` on."""
        flat, width = values.view(-1), self.parameter.shape[1:].numel()
        for band in self.bands:
            at, stop = max(start, band.rows.start * width), min(start + len(flat), band.rows.stop * width)
            while at < stop:
                row, column = divmod(at, width)
                rows = 0 if column else (stop - at) // width
                shape = (rows, width) if rows else (1, min(width - column, stop - at))
                block = flat[at - start :][: shape[0] * shape[1]].view(shape)
                yield Piece(band.name, band.whole_shape, band.row + row - band.rows.start, band.column + column, block)
                at += block.numel()
