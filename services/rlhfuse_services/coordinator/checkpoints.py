"""The run's `checkpoints/` folder. The trainer writes the tensors; the position in the run is written here."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhfuse_services.coordinator.atomic import writing_folder
from rlhfuse_services.coordinator.stored import Stored

_POSITION = "position.json"


class Position(Stored):
    step: int
    rows_taken: int


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, step: int) -> Path:
        return self._root / f"{step:06d}"

    def latest(self) -> Position:
        if not (steps := self._steps()):
            return Position(step=0, rows_taken=0)
        return Position.read(self.folder(max(steps)) / _POSITION)

    @contextmanager
    def saving(self, position: Position) -> Iterator[Path]:
        """Earlier checkpoints are removed only once this one is whole."""
        with writing_folder(self.folder(position.step)) as folder:
            yield folder
            position.write(folder / _POSITION)
        for step in self._steps():
            if step < position.step:
                shutil.rmtree(self.folder(step))

    def _steps(self) -> list[int]:
        return [int(folder.name) for folder in self._root.glob("*") if folder.name.isdecimal()]
