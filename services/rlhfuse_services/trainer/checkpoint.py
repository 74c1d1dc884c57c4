"""Pieces to a torch.distributed.checkpoint folder and back. It records whole tensors, however they were cut."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rlhfuse.errors import JobError
from rlhfuse_services.modeling.pieces import Piece


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    dimensions = len(piece.whole_shape)
    return ChunkStorageMetadata(torch.Size([piece.row, piece.column][:dimensions]), piece.values.shape[:dimensions])


def _shaped(piece: Piece) -> Tensor:
    return piece.values.view(_chunk(piece).sizes)


class _Saving(checkpoint.DefaultSavePlanner):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {MetadataIndex(piece.name, _chunk(piece).offsets): piece for piece in pieces}

    def create_local_plan(self) -> SavePlan:
        def data(piece: Piece) -> TensorWriteData:
            return TensorWriteData(_chunk(piece), TensorProperties(piece.values.dtype), torch.Size(piece.whole_shape))

        return SavePlan([WriteItem(at, WriteItemType.SHARD, tensor_data=data(p)) for at, p in self._pieces.items()])

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return _shaped(self._pieces[index])


class _Loading(checkpoint.DefaultLoadPlanner):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {MetadataIndex(piece.name, _chunk(piece).offsets): piece for piece in pieces}

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for piece in self._pieces.values():
            stored: Any = self.metadata.state_dict_metadata.get(piece.name)
            if stored is None or stored.size != piece.whole_shape:
                raise ValueError(f"it holds no {piece.name} of shape {list(piece.whole_shape)}")
            items += create_read_items_for_chunk_list(piece.name, stored, [_chunk(piece)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return _shaped(self._pieces[index])


@contextmanager
def _naming_failure(verb: str, folder: Path) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # it says that it runs in one process
        try:
            yield
        except checkpoint.CheckpointException as error:
            raise JobError(f"cannot {verb} the checkpoint {folder}: {next(iter(error.failures.values()))[0]}") from None


def save(pieces: Sequence[Piece], folder: Path, *, is_alone: bool) -> None:
    """All ranks call it together. A piece that several hold is written by one."""
    with _naming_failure("save", folder):
        checkpoint.save({}, checkpoint_id=folder, planner=_Saving(pieces), no_dist=is_alone)


def load(pieces: Sequence[Piece], folder: Path) -> None:
    with _naming_failure("load", folder):
        checkpoint.load({}, checkpoint_id=folder, planner=_Loading(pieces), no_dist=True)


def shapes(folder: Path) -> dict[str, torch.Size]:
    stored: Any = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: tensor.size for name, tensor in stored.items()}
