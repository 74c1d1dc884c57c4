"""Where a run is written, and where each of its parts lies."""

from pathlib import Path


class Destination:
    def __init__(self, path: Path, setting: str, owner: str | None = None) -> None:
        self.path = path
        self.advice = f"choose another {setting}"
        self.owner = owner
        """The uid of the RLHFJob in a cluster."""
        self.model, self.metrics, self.samples = path / "model", path / "metrics.jsonl", path / "samples"
        self.checkpoints, self.record, self.traces = path / "checkpoints", path / "run.json", path / "traces"

    def samples_of(self, step: int) -> Path:
        return self.samples / f"{step:06d}.jsonl"

    def trace_of(self, step: int) -> Path:
        return self.traces / f"{step:06d}.json"
