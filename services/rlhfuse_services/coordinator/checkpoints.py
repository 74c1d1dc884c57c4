"""The run's `checkpoints/` folder. The trainer writes the tensors; the position in the run is written here."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from rlhfuse_services.coordinator.atomic import writing_folder
from rlhfuse_services.coordinator.stored import FORMAT_VERSION, read_versioned

_POSITION = "position.json"


@dataclass(frozen=True)
class Position:
    step: int = 0
    rows_taken: int = 0


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, step: int) -> Path:
        return self._root / f"{step:06d}"

    def latest(self) -> Position:
        if not (steps := self._steps()):
            return Position()
        stored = read_versioned(self.folder(max(steps)) / _POSITION)
        return Position(stored["step"], stored["rows_taken"])

    @contextmanager
    def saving(self, position: Position) -> Iterator[Path]:
        """Earlier checkpoints are removed only once this one is whole."""
        with writing_folder(self.folder(position.step)) as folder:
            yield folder
            (folder / _POSITION).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(position)}))
        for step in self._steps():
            if step < position.step:
                shutil.rmtree(self.folder(step))

    def _steps(self) -> list[int]:
        return [int(folder.name) for folder in self._root.glob("*") if folder.name.isdecimal()]
