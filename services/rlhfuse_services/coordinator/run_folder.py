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
from rlhfuse.destination import Destination
from rlhfuse.errors import JobError, UserError
from rlhfuse.planning.trace import Trace
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator import atomic
from rlhfuse_services.coordinator.metrics import MetricsLine
from rlhfuse_services.coordinator.run_record import RunRecord, data_digest
from rlhfuse_services.coordinator.sample_lines import sample_lines
from rlhfuse_services.samples import Group

_LOCK = ".lock"
_NOT_CONTENT = {_LOCK, f"run.json{atomic.PARTIAL}", "lost+found", ".DS_Store"}


class AlreadyFinished(Exception):
    """This very job, and not only one of its name, has finished here before."""

    def __init__(self, last_line: MetricsLine | None) -> None:
        self.last_line = last_line


class RunFolder:
    def __init__(self, place: Destination, record: RunRecord) -> None:
        self.place, self._record = place, record

    @classmethod
    @contextmanager
    def claim(cls, place: Destination, job: RLHFJob, rows: Sequence[Row]) -> Iterator[Self]:
        path, folder = place.path, cls(place, RunRecord(job=job, data_sha256=data_digest(rows), owner=place.owner))
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file; {place.advice}")
        path.mkdir(parents=True, exist_ok=True)
        if not place.record.exists() and {entry.name for entry in path.iterdir()} - _NOT_CONTENT:
            raise UserError(f"{path} is not empty, and holds no rlhfuse run; {place.advice}")
        with (path / _LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it when the holder dies
            except BlockingIOError:
                raise JobError(f"{path} is in use by a run that is still going; {place.advice}") from None
            folder._check_resumable()
            yield folder

    def begin_after(self, step: int, model_fingerprints: dict[str, str]) -> list[MetricsLine]:
        """Drops the lines of later steps, which no checkpoint holds and which will be run again. Returns the rest."""
        self._record.model_fingerprints = model_fingerprints
        self._check_resumable()
        self._record.write(self.place.record)
        for folder in (self.place.samples, self.place.traces, self.place.checkpoints):
            folder.mkdir(exist_ok=True)
        kept = self.read_metrics()[:step]
        atomic.write_file(self.place.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        for file in (*self.place.samples.glob("*.jsonl"), *self.place.traces.glob("*.json")):
            if file.stem.isdecimal() and int(file.stem) > step:
                file.unlink()
        return kept

    def record(self, line: MetricsLine, groups: Sequence[Group], trace: Trace) -> None:
        atomic.write_file(self.place.trace_of(line["step"]), trace.to_json())
        atomic.write_file(self.place.samples_of(line["step"]), "".join(sample_lines(groups, self._record.job.spec)))
        with self.place.metrics.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file)

    def read_metrics(self) -> list[MetricsLine]:
        """Less a last line that a crash cut short."""
        try:
            return [json.loads(line) for line in self.place.metrics.read_bytes().split(b"\n")[:-1]]
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise UserError(f"{self.place.metrics} is damaged: {error}") from None

    @contextmanager
    def exporting(self) -> Iterator[Path]:
        with atomic.writing_folder(self.place.model) as destination:
            yield destination
            for file in destination.glob("*.safetensors"):  # written as private, whatever the user's umask
                shutil.copymode(self.place.record, file)
        self._record.finished = True
        self._record.write(self.place.record)

    def _check_resumable(self) -> None:
        if not self.place.record.exists():
            return
        stored = RunRecord.read(self.place.record)
        if stored.finished or self.place.model.exists():
            if stored.owner and stored.owner == self.place.owner:
                raise AlreadyFinished(next(reversed(self.read_metrics()), None))
            name = stored.job.metadata.name
            raise UserError(f"{self.place.path} holds the finished run of '{name}'; {self.place.advice}")
        # A try that ended before its first step holds nothing to protect, and the manifest is often what needed fixing.
        has_steps = self.read_metrics() or any(self.place.samples.glob("*")) or any(self.place.checkpoints.glob("*"))
        if has_steps and (changed := stored.differences(self._record)):
            raise UserError(
                f"{self.place.path} holds an unfinished run of another job, "
                f"which differs in {', '.join(changed)}; {self.place.advice}"
            )
