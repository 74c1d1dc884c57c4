"""Runs jobs through the `rlhfuse` command, and reads their folders."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file

import plain
from making import merged
from rlhfuse.spec.loading import load_job
from rlhfuse_services.generation.sampler import Sampler

PROMPTS = ["the cat", "a", "once upon a time there was", "go on", "what is it", "hello there", "b c d", "why not"]
REWARDS = """
def vowels(completions, **_):
    return [sum(map(str(text).count, "eiu")) + len(text) / 7 for text in completions]

def sometimes(solution_str, **_):
    if solution_str.startswith(("c", "d", "e", "f", "g")):
        raise ValueError("cannot judge this")
    return {"score": solution_str.count("o")}
"""
# Equal results are promised in float32, so these runs stay off a GPU.
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Job:
    def __init__(self, folder, actor, rows=None, code=REWARDS, **changes):
        folder.mkdir(exist_ok=True)
        self.manifest, self.output = folder / "job.yaml", folder / "run"
        rows = rows or [{"prompt": prompt} for prompt in PROMPTS]
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "rewards.py").write_text(code)
        base = {
            "algorithm": {"name": "grpo", "groupSize": 4},
            "models": {"actor": {"path": actor}},
            "data": {"path": "prompts.jsonl"},
            "rewards": [{"type": "python", "function": "rewards.py:vowels"}],
            "sampling": {"maxNewTokens": 12},
            "training": {"steps": 3, "promptsPerStep": 3, "optimizer": "sgd", "learningRate": 0.05},
        }
        head = {"apiVersion": "rlhfuse.io/v1alpha1", "kind": "RLHFJob", "metadata": {"name": "test"}}
        self.manifest.write_text(json.dumps(head | {"spec": merged(base, changes)}))

    @property
    def spec(self):
        return load_job(self.manifest).spec

    @property
    def metrics(self):
        return read_lines(self.output / "metrics.jsonl")

    @property
    def weights(self):
        return load_file(self.output / "model" / "model.safetensors")

    def samples(self, step):
        return read_lines(self.output / "samples" / f"{step:06d}.jsonl")

    def command(self, *overrides):
        settings = [f"--set={override}" for override in overrides]
        return [sys.executable, "-m", "rlhfuse", "run", str(self.manifest), "--output", str(self.output), *settings]

    def run(self, *overrides):
        result = subprocess.run(self.command(*overrides), env=ENVIRONMENT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        self.printed = result.stdout + result.stderr
        return self

    def refusal(self, *overrides):
        result = subprocess.run(self.command(*overrides), env=ENVIRONMENT, capture_output=True, text=True)
        assert result.returncode == 1, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    @contextmanager
    def running(self, *overrides, until):
        """The launcher and its descendants, once `until` holds."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        launcher = psutil.Popen(self.command(*overrides), env=ENVIRONMENT, **pipes)
        try:
            while not until():
                assert launcher.poll() is None, launcher.stdout.read()
                time.sleep(0.02)
            yield launcher, launcher.children(recursive=True)
        finally:
            if launcher.poll() is None:
                launcher.kill()
            launcher.communicate()

    def has_step(self, step):
        return lambda: (self.output / "samples" / f"{step:06d}.jsonl").exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline, [process.cmdline() for process in processes if is_alive(process)]
        time.sleep(0.05)


def assert_same_run(one, other):
    assert [line["step"] for line in other.metrics] == list(range(1, one.spec.training.steps + 1))
    for step, (line, other_line) in enumerate(zip(one.metrics, other.metrics, strict=True), start=1):
        for sample, twin in zip(one.samples(step), other.samples(step), strict=True):
            assert (sample["prompt_index"], sample["member"]) == (twin["prompt_index"], twin["member"])
            if sample["completion_ids"] != twin["completion_ids"]:
                assert race_margin(one, step, sample, twin) < 1e-4
                pytest.skip(f"the runs part at a near-tie in step {step}")
            assert sample["logprobs"] == pytest.approx(twin["logprobs"], abs=1e-4)
            assert sample["advantage"] == pytest.approx(twin["advantage"], abs=1e-3)
            assert twin["weight_version"] == step - 1
        assert other_line["learning_rate"] == line["learning_rate"]
        assert other_line["loss"] == pytest.approx(line["loss"], abs=1e-4)
        assert other_line["logprob_gap"] < 1e-4
    torch.testing.assert_close(other.weights, one.weights, atol=1e-5, rtol=0)


def race_margin(job, step, sample, twin):
    """By how much the closest race was won, at the first token where two samples differ."""
    spec, oracle = job.spec, plain.Trainer(job.spec)
    for earlier in range(1, step):
        oracle.step(earlier, job.samples(earlier))
    pairs = enumerate(zip(sample["completion_ids"], twin["completion_ids"], strict=False))
    position = next(index for index, (left, right) in pairs if left != right)
    logits = plain.logits(oracle.actor, sample["prompt_ids"], sample["completion_ids"])[position].detach()
    noise = Sampler(len(logits), spec.training.seed).noise_for(step, sample["group"], sample["member"], position)
    blocks = (logits / spec.sampling.temperature).softmax(0).split(int((len(logits) - 1) ** 0.5) + 1)
    among_blocks = torch.stack([block.sum() for block in blocks]) / -torch.tensor(noise.random(len(blocks))).log()
    winner = blocks[among_blocks.argmax()]
    inside = winner / -torch.tensor(noise.random(len(winner))).log()
    return min(float(-race.log().topk(2).values.diff()) for race in (among_blocks, inside))


def spans_of(job, step, name=None):
    """A trace's slices in order of their start, with the names of their worker and lane."""
    events = json.loads((job.output / "traces" / f"{step:06d}.json").read_text())["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    slices = (event for event in events if event["ph"] == "X" and name in (None, event["name"]))
    return [one | {"worker": names[one["pid"], None], "lane": names[one["pid"], one["tid"]]} for one in slices]
