"""Fusion in real processes: it changes when work happens, and nothing that is learned."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
from ruamel.yaml import YAML

import running
import tiny
from fusing import LONG, SLOW_DECODING, migrating, total
from making import merged
from running import Job, assert_same_run, spans_of

TWO = {"trainer": {"replicas": 2}}
MISHAPS = {
    "source": """
    def dying(tail, stamp):
        for chunk in send(tail, stamp):
            yield chunk
            if stamp.step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
    service.send = dying
""",
    "destination": """
    def dying(chunks, group, stamp):
        if stamp.step == 2:
            next(chunks)
            os.kill(os.getpid(), signal.SIGKILL)
        return receive(chunks, group, stamp)
    service.receive = dying
""",
    "link": """
    def damaging(tail, stamp):
        for chunk in send(tail, stamp):
            chunk.data = bytes([chunk.data[0] ^ 1]) + chunk.data[1:]
            yield chunk
    service.send = damaging
""",
}


@pytest.fixture(autouse=True)
def in_workers(tmp_path, monkeypatch):
    def inject(code=""):
        (tmp_path / "site" / "sitecustomize.py").write_text(SLOW_DECODING + code)

    (tmp_path / "site").mkdir()
    inject()
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    monkeypatch.setitem(running.ENVIRONMENT, "PYTHONPATH", path)
    return inject


@pytest.mark.parametrize(
    ("algorithm", "workers"),
    [({"name": "grpo"}, TWO), ({"name": "ppo"}, {"generation": {"replicas": 3}})],
    ids=["grpo", "ppo"],
)
def test_fusion_by_cache_or_by_tokens_equals_none(algorithm, workers, tmp_path, actor_path):
    judge = tiny.save_classifier(tmp_path / "judge", seed=3)
    rewards = [{"type": "python", "function": "rewards.py:sometimes"}, {"type": "model", "path": judge}]
    common = LONG | {"algorithm": algorithm, "rewards": rewards, "workers": workers}
    unfused = Job(tmp_path / "unfused", actor_path, **common, fusion=migrating("tokens") | {"interStage": False}).run()
    assert not any(
        total(unfused, name) for name in ("migrated_samples", "early_scored_tokens", "early_gradient_tokens")
    )
    for step in (1, 2):
        decoded = max(span["ts"] + span["dur"] for span in spans_of(unfused, step, "decode"))
        assert (
            min(span["ts"] for span in spans_of(unfused, step, "score")) > decoded - 20_000
        )  # clocks are aligned by RPC

    for mechanism in ("kvCache", "tokens"):
        fused = Job(tmp_path / mechanism, actor_path, **common, fusion=migrating(mechanism)).run()
        assert_same_run(unfused, fused)
        assert all(line["migrated_samples"] for line in fused.metrics)
        assert (total(fused, "migrated_kv_bytes") > 0, total(fused, "migration_fallbacks")) == (
            mechanism == "kvCache",
            0,
        )
        assert total(fused, "early_scored_tokens") > 0
        assert (total(fused, "early_gradient_tokens") > 0) == (algorithm["name"] == "grpo")
        prefilled = sum(span["args"]["units"] for step in (1, 2) for span in spans_of(fused, step, "prefill"))
        assert (prefilled == total(fused, "prompt_tokens")) == (mechanism == "kvCache")
        if "generation" in workers:
            scorers = {span["worker"] for step in (1, 2) for span in spans_of(fused, step, "score")}
            assert any(name.startswith("generation") for name in scorers)
            assert {span["worker"] for span in spans_of(fused, 1, "reward functions")} == {"trainer-0"}


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "ppo", "normalizeAdvantages": False}, "training": {"miniBatches": 2, "epochs": 2}},
        {
            "algorithm": {
                "dynamicSampling": {},
                "klCoefficient": 0,
                "maskTruncated": True,
                "lossAggregation": "sequence",
            }
        },
    ],
    ids=["ppo", "dapo"],
)
def test_early_gradients_give_the_update_of_late_ones(changes, tmp_path, actor_path):
    code = "def vowels(completion_ids, **_):\n    return [ids[0] % 4 == 0 for ids in completion_ids]"
    common = merged(LONG, changes) | {"code": code}
    fused = Job(tmp_path / "fused", actor_path, **common, workers=TWO, fusion=migrating("kvCache")).run()
    assert_same_run(Job(tmp_path / "late", actor_path, **common, fusion={"interStage": False}).run(), fused)
    assert total(fused, "early_gradient_tokens") > 0
    assert ("dynamicSampling" in changes["algorithm"]) == (total(fused, "samples") > 48)


def test_a_failed_transfer_or_the_death_of_either_side_loses_nothing(in_workers, tmp_path, actor_path):
    common = merged(LONG, {"training": {"checkpointEvery": 1}})
    unbroken = Job(tmp_path / "unbroken", actor_path, **common).run()
    job = Job(tmp_path / "job", actor_path, **common, workers=TWO, fusion=migrating("kvCache"))
    for side in ("source", "destination"):
        in_workers(MISHAPS[side])
        assert "error: trainer-" in job.refusal()
        assert [line["step"] for line in job.metrics] == [1]

    in_workers(MISHAPS["link"])
    assert "as their caches did not arrive: a chunk is damaged" in job.run().printed
    assert_same_run(unbroken, job)
    last = job.metrics[-1]
    assert (last["migration_fallbacks"], last["migrated_kv_bytes"]) == (last["migrated_samples"], 0)
    assert last["migrated_samples"] > 0


def test_async_rewards_overlap_each_other_and_decoding(tmp_path, actor_path):
    # No call returns until all six groups' calls have begun.
    code = "import asyncio\nall_groups = asyncio.Barrier(6)\n"
    code += "async def vowels(completions):\n    await all_groups.wait()\n    return list(map(len, completions))"
    job = Job(tmp_path / "job", actor_path, **LONG, code=code).run("rewards.0.timeoutSeconds=20")
    calls = spans_of(job, 1, "reward functions")
    assert calls[0]["ts"] < spans_of(job, 1, "decode")[-1]["ts"]
    assert (len(calls) > 1, total(job, "failed_rewards")) == (True, 0)


def test_a_trace_accounts_for_a_step_and_plan_reads_it(tmp_path, actor_path):
    job = Job(tmp_path / "job", actor_path, **LONG, workers=TWO).run()
    spans, line = spans_of(job, 2), job.metrics[1]
    assert sum(span["args"]["units"] for span in spans if span["name"] == "decode") == line["completion_tokens"]
    assert max(span["ts"] + span["dur"] for span in spans) <= line["step_seconds"] * 1e6
    for lane in {span["tid"] for span in spans}:
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(span for span in spans if span["tid"] == lane))
    busy = sum(span["dur"] for span in spans if span["lane"] == "device") / 1e6
    assert line["idle_share"] == pytest.approx(1 - busy / (2 * line["step_seconds"]), abs=1e-3)

    def plan(*arguments):
        command = [sys.executable, "-m", "rlhfuse", "plan", job.manifest, *arguments]
        return subprocess.run(command, env=running.ENVIRONMENT, capture_output=True, text=True)

    for arguments, workers in [([], 2), (["--from-run", job.output, "--workers=5", "--set=algorithm.groupSize=7"], 5)]:
        fragment = YAML(typ="safe").load(plan(*arguments).stdout)
        assert sum(role["replicas"] for role in fragment["workers"].values()) == workers
        assert Job(tmp_path / "advised", actor_path, **fragment).spec.fusion.migration.ratio is not None
    assert "its timings are of the actor" in plan("--from-run", job.output, "--set=algorithm.klCoefficient=0").stderr
    assert "were cut at 60 tokens" in plan("--from-run", job.output, "--set=sampling.maxNewTokens=70").stderr
    (job.output / "traces" / "000002.json").write_text(json.dumps({"traceEvents": 3}))
    assert "error: --from-run: cannot read the run" in plan("--from-run", job.output).stderr
