"""A run's folder. One coordinator holds it at a time, and it never overwrites a finished run or another job's files."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

from rlhfuse.data.rows import Row
from rlhfuse.errors import UserError
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator import atomic
from rlhfuse_services.coordinator.identity import data_digest, differences
from rlhfuse_services.coordinator.metrics import MetricsLine
from rlhfuse_services.coordinator.sample_lines import sample_lines
from rlhfuse_services.coordinator.stored import FORMAT_VERSION, read_versioned
from rlhfuse_services.samples import Group

_LOCK = ".lock"
_NOT_CONTENT = {_LOCK, f"run.json{atomic.PARTIAL}", "lost+found", ".DS_Store"}
_ELSEWHERE = "choose another --output"


class RunFolder:
    def __init__(self, path: Path, job: RLHFJob, digest: str) -> None:
        self.path, self._job, self._digest = path, job, digest
        self.model, self._metrics, self._samples = path / "model", path / "metrics.jsonl", path / "samples"
        self._record = path / "run.json"

    @classmethod
    @contextmanager
    def claim(cls, path: Path, job: RLHFJob, rows: Sequence[Row]) -> Iterator[Self]:
        folder = cls(path, job, data_digest(rows))
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file; {_ELSEWHERE}")
        path.mkdir(parents=True, exist_ok=True)
        if not folder._record.exists() and {entry.name for entry in path.iterdir()} - _NOT_CONTENT:
            raise UserError(f"{path} is not empty, and holds no rlhfuse run; {_ELSEWHERE}")
        with (path / _LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it when the holder dies
            except BlockingIOError:
                raise UserError(f"{path} is in use by a run that is still going; {_ELSEWHERE}") from None
            folder._check_resumable()
            yield folder

    def begin_after(self, step: int) -> None:
        """Drops the lines of later steps, which no checkpoint holds, and which will be run again."""
        record = {"format_version": FORMAT_VERSION, "data_sha256": self._digest, "job": self._job.model_dump()}
        atomic.write_file(self._record, json.dumps(record, indent=2) + "\n")
        for folder in (self._samples, self.path / "checkpoints"):
            folder.mkdir(exist_ok=True)
        self._metrics.touch()
        atomic.write_file(self._metrics, "".join(self._metrics.read_text().splitlines(keepends=True)[:step]))
        for file in self._samples.glob("*.jsonl"):
            if file.stem.isdecimal() and int(file.stem) > step:
                file.unlink()

    def record(self, line: MetricsLine, groups: Sequence[Group]) -> None:
        atomic.write_file(self._samples / f"{line['step']:06d}.jsonl", "".join(sample_lines(groups, self._job.spec)))
        with self._metrics.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file)

    def exporting(self) -> AbstractContextManager[Path]:
        return atomic.writing_folder(self.model)

    def _check_resumable(self) -> None:
        if not self._record.exists():
            return
        stored = read_versioned(self._record)
        job = RLHFJob.model_validate(stored["job"])
        if self.model.exists():
            raise UserError(f"{self.path} holds the finished run of '{job.metadata.name}'; {_ELSEWHERE}")
        changed = differences(job, self._job) + ["the data's rows"] * (stored["data_sha256"] != self._digest)
        # A try that ended before its first step holds nothing to protect, and the manifest is often what needed fixing.
        if changed and self._metrics.exists() and self._metrics.stat().st_size:
            raise UserError(
                f"{self.path} holds an unfinished run of another job, "
                f"which differs in {', '.join(changed)}; {_ELSEWHERE}"
            )
