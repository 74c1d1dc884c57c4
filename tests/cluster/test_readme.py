"""The README's Kubernetes section, word for word, on a pretrained model."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import pipeline

import kube
from kube import ROOT, kubectl, main_container, remove_all
from running import read_lines

ACTOR, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The cluster has no route to the hub, so the chart is also given a mirror, as docs/kubernetes.md says.
PRELUDE = """
set -e
. ../venv/bin/activate
helm() { command helm "$@" --values ../mirror.json; }
"""


@pytest.fixture
def clone(tmp_path):
    remove_all()
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "runs"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    yield tmp_path / "clone"
    kubectl("delete", "pvc", "--all", "--wait=false", namespace="default")
    kube.run("helm", "uninstall", "rlhfuse", "--namespace", "rlhfuse", "--ignore-not-found")
    remove_all()


@pytest.mark.skipif("RLHFUSE_TEST_OWN_CLUSTER" not in os.environ, reason="it installs rlhfuse for the whole cluster")
@pytest.mark.timeout(1200)
def test_the_readme_trains_a_pretrained_model_in_pods(clone, serve_hub):
    section = (clone / "README.md").read_text().partition("## On Kubernetes")[2]
    commands = re.search("```sh\n(.*?)```", section, re.DOTALL)[1]
    folders = {name: Path(try_to_load_from_cache(name, "config.json")).parent for name in (ACTOR, JUDGE)}
    with serve_hub(folders) as endpoint:
        mirror = main_container(env=[{"name": "HF_ENDPOINT", "value": endpoint}])
        (clone.parent / "mirror.json").write_text(json.dumps({"jobs": {"podTemplate": mirror}}))
        environment = kube.ENVIRONMENT | {"REGISTRY": kube.REGISTRY}
        subprocess.run(["bash", "-c", PRELUDE + commands], cwd=clone, env=environment, check=True)

    run = clone / "runs" / "positive-reviews"
    rewards = [line["reward_mean"] for line in read_lines(run / "metrics.jsonl")]
    assert fmean(rewards[:5]) < 0.8 < 0.9 < fmean(rewards[-5:])
    torch.manual_seed(0)
    texts = pipeline("text-generation", str(run / "model"))("The film was", max_new_tokens=20, num_return_sequences=16)
    verdicts = pipeline("text-classification", str(folders[JUDGE]))([text["generated_text"] for text in texts])
    assert sum(verdict["label"] == "POSITIVE" for verdict in verdicts) >= 14
