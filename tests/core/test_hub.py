"""Data and configs from a hub, and which of its failures are worth another try."""

import os
import subprocess
import sys

import pytest

from hub import serving
from running import Job

VALIDATE = """
import sys
from rlhfuse.data.rows import read_rows
from rlhfuse.errors import JobError
from rlhfuse.preflight import check_models
from rlhfuse.spec.loading import load_job, Path
spec = load_job(Path(sys.argv[1])).spec
try:
    check_models(spec, rows := read_rows(spec.data))
    print(len(rows), "rows")
except JobError as error:
    print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    ("file", "status", "outcome"),
    [
        ("prompts.jsonl", None, "8 rows"),
        ("absent.jsonl", None, "UserError spec.data.path: hf://datasets/org/rows/absent.jsonl is not a file"),
        ("prompts.jsonl", 401, "UserError spec.data.path"),
        ("prompts.jsonl", 507, "JobError spec.data.path"),
    ],
)
def test_a_hub_file(tmp_path, actor_path, file, status, outcome):
    job = Job(tmp_path, "org/actor", data={"path": f"hf://datasets/org/rows/{file}"})
    with serving("127.0.0.1", {"org/actor": actor_path, "datasets/org/rows": tmp_path}, status=status) as endpoint:
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", VALIDATE, job.manifest]
        assert subprocess.check_output(command, env=os.environ | hub, text=True).startswith(outcome)
