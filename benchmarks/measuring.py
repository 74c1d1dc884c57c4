"""Runs a training command, on the CPU unless it is shown a GPU, and reads its metrics and its peak memory."""

import contextlib
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil

from rlhfuse.errors import JobError
from rlhfuse.planning.topology import MEMORY_ENVIRONMENT


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]
    peak_bytes: int
    """Of all its processes together."""
    largest_process_bytes: int

    def mean(self, name: str, steps: slice = slice(None)) -> float:
        return fmean(step[name] for step in self.steps[steps])

    @property
    def tokens_per_second(self) -> float:
        return self.mean("completion_tokens") / self.mean("step_seconds")


def _resident_bytes(root: psutil.Process) -> list[int]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process.memory_info().rss for process in [root, *root.children(recursive=True)]]
    return [0]


def run_command(manifest: Path, settings: list[str]) -> list[str]:
    return ["-m", "rlhfuse", "run", str(manifest), *(f"--set={each}" for each in settings)]


def measure(command: list[str], output: Path | None = None, **variables: str) -> Run:
    environment = os.environ | MEMORY_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""} | variables
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        folder = output or Path(scratch)
        process = psutil.Popen([sys.executable, *command, "--output", folder], env=environment, stdout=log, stderr=log)
        peak = largest = 0
        while process.poll() is None:
            sizes = _resident_bytes(process)
            peak, largest = max(peak, sum(sizes)), max(largest, *sizes)
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            raise JobError(f"{' '.join(command)} ended with status {process.returncode}:\n{log.read()[-3000:]}")
        return Run([json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()], peak, largest)
