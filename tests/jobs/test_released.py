"""What released versions stored opens whole."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from running import ENVIRONMENT, read_lines


def test_a_run_of_format_1_resumes_to_the_model_of_its_own_release(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "format-1", tmp_path / "stored")
    before = read_lines(folder / "run" / "metrics.jsonl")
    command = [sys.executable, "-m", "rlhfuse", "run", folder / "job.yaml", "--output", folder / "run"]
    assert b"resuming after step 2" in subprocess.check_output(command, env=ENVIRONMENT)

    assert read_lines(folder / "run" / "metrics.jsonl")[:2] == before
    weights = load_file(folder / "run" / "model" / "model.safetensors")
    torch.testing.assert_close(weights, load_file(folder / "final.safetensors"), atol=1e-5, rtol=0)
