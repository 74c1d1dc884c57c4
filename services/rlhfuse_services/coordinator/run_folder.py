"""A run's folder. One coordinator holds it at a time, and it never overwrites a finished run or another job's files."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from rlhfuse.data.rows import Row
from rlhfuse.errors import UserError
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator import atomic
from rlhfuse_services.coordinator.metrics import MetricsLine
from rlhfuse_services.coordinator.run_record import RunRecord, data_digest
from rlhfuse_services.coordinator.sample_lines import sample_lines
from rlhfuse_services.samples import Group

_LOCK = ".lock"
_NOT_CONTENT = {_LOCK, f"run.json{atomic.PARTIAL}", "lost+found", ".DS_Store"}
_ELSEWHERE = "choose another --output"


class RunFolder:
    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path, self._record = path, record
        self.model, self._metrics, self._samples = path / "model", path / "metrics.jsonl", path / "samples"
        self.checkpoints, self._record_path = path / "checkpoints", path / "run.json"

    @classmethod
    @contextmanager
    def claim(cls, path: Path, job: RLHFJob, rows: Sequence[Row]) -> Iterator[Self]:
        folder = cls(path, RunRecord(job=job, data_sha256=data_digest(rows)))
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file; {_ELSEWHERE}")
        path.mkdir(parents=True, exist_ok=True)
        if not folder._record_path.exists() and {entry.name for entry in path.iterdir()} - _NOT_CONTENT:
            raise UserError(f"{path} is not empty, and holds no rlhfuse run; {_ELSEWHERE}")
        with (path / _LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it when the holder dies
            except BlockingIOError:
                raise UserError(f"{path} is in use by a run that is still going; {_ELSEWHERE}") from None
            folder._check_resumable()
            yield folder

    def begin_after(self, step: int, model_fingerprints: dict[str, str]) -> None:
        """Drops the lines of later steps, which no checkpoint holds, and which will be run again."""
        self._record.model_fingerprints = model_fingerprints
        self._check_resumable()
        self._record.write(self._record_path)
        for folder in (self._samples, self.checkpoints):
            folder.mkdir(exist_ok=True)
        atomic.write_file(self._metrics, "".join(json.dumps(line) + "\n" for line in self.read_metrics()[:step]))
        for file in self._samples.glob("*.jsonl"):
            if file.stem.isdecimal() and int(file.stem) > step:
                file.unlink()

    def record(self, line: MetricsLine, groups: Sequence[Group]) -> None:
        atomic.write_file(
            self._samples / f"{line['step']:06d}.jsonl", "".join(sample_lines(groups, self._record.job.spec))
        )
        with self._metrics.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file)

    def read_metrics(self) -> list[MetricsLine]:
        """Less a last line that a crash cut short."""
        try:
            return [json.loads(line) for line in self._metrics.read_bytes().split(b"\n")[:-1]]
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise UserError(f"{self._metrics} is damaged: {error}") from None

    @contextmanager
    def exporting(self) -> Iterator[Path]:
        with atomic.writing_folder(self.model) as destination:
            yield destination
            for file in destination.glob("*.safetensors"):  # written as private, whatever the user's umask
                shutil.copymode(self._record_path, file)
        self._record.finished = True
        self._record.write(self._record_path)

    def _check_resumable(self) -> None:
        if not self._record_path.exists():
            return
        stored = RunRecord.read(self._record_path)
        if stored.finished or self.model.exists():
            raise UserError(f"{self.path} holds the finished run of '{stored.job.metadata.name}'; {_ELSEWHERE}")
        # A try that ended before its first step holds nothing to protect, and the manifest is often what needed fixing.
        has_steps = self.read_metrics() or any(self._samples.glob("*")) or any(self.checkpoints.glob("*"))
        if has_steps and (changed := stored.differences(self._record)):
            raise UserError(
                f"{self.path} holds an unfinished run of another job, "
                f"which differs in {', '.join(changed)}; {_ELSEWHERE}"
            )
