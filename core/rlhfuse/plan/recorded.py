"""The lengths and timings in a run's folder."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from rlhfuse.destination import Destination
from rlhfuse.errors import JobError, UserError
from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.trace import Trace
from rlhfuse.planning.tuning import RECENT_STEPS
from rlhfuse.planning.work import Part, Span
from rlhfuse.spec.job import JobSpec

PROFILE_STEPS = 3


class Recorded(NamedTuple):
    steps: list[list[Part]]
    hardware: Hardware
    spans: list[Span]
    spec: JobSpec

    def check_models(self, spec: JobSpec) -> None:
        if (theirs := _models(self.spec)) != (ours := _models(spec)):
            raise UserError(f"--from-run: its timings are of {theirs}; this job runs {ours}")


def profile(manifest: Path, overrides: Sequence[str], spec: JobSpec) -> Recorded:
    with tempfile.TemporaryDirectory(prefix="rlhfuse-profile-") as folder:
        settings = [f"--set={override}" for override in (*overrides, f"training.steps={PROFILE_STEPS}")]
        command = [
            sys.executable,
            "-P",
            "-m",
            "rlhfuse",
            "run",
            str(manifest.absolute()),
            "--output",
            folder,
            *settings,
        ]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise JobError("the profiling run failed; --from-run and --device plan without one")
        return read_run(Path(folder), spec)


def read_run(folder: Path, spec: JobSpec) -> Recorded:
    run = Destination(folder, "--from-run")
    numbers = sorted(int(file.stem) for file in run.traces.glob("*.json") if file.stem.isdecimal())[-RECENT_STEPS:]
    if not numbers:
        raise UserError(f"--from-run: {folder} holds no step with a trace")
    try:
        theirs = JobSpec.model_validate(json.loads(run.record.read_bytes())["job"]["spec"])
        traces = [Trace.from_json(run.trace_of(step).read_bytes()) for step in numbers]
        steps = [_lengths(run.samples_of(step)) for step in numbers]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"--from-run: cannot read the run in {folder}: {error!s:.300}") from None
    limit = theirs.sampling.max_new_tokens
    if limit < spec.sampling.max_new_tokens and any(limit in part.lengths.values() for step in steps for part in step):
        raise UserError(f"--from-run: its samples were cut at {limit} tokens, so it cannot tell this job's tail")
    warm = traces[1:] or traces  # a first step also pays for fresh memory
    return Recorded(steps, traces[-1].hardware, [span for trace in warm for span in trace.spans], theirs)


def _models(spec: JobSpec) -> str:
    """By the last part of their paths, as a run may have been made in pods."""
    models = {"actor": spec.models.actor, "reference": spec.reference, "critic": spec.critic}
    paths = [(role, model.path) for role, model in models.items() if model]
    paths += [("reward model", reward.path) for reward in spec.reward_models.values()]
    return ", ".join(f"the {role} {PurePath(path).name}" for role, path in paths)


def _lengths(samples: Path) -> list[Part]:
    lengths: dict[tuple[int, int], dict[int, int]] = {}
    with samples.open("rb") as lines:
        for sample in map(json.loads, lines):
            group = sample["group"], len(sample["prompt_ids"])
            lengths.setdefault(group, {})[sample["member"]] = len(sample["completion_ids"])
    if not lengths:
        raise ValueError(f"{samples.name} is empty")
    return [Part(*group, by_member) for group, by_member in lengths.items()]
