"""Samples and their caches move from pod to pod, and nothing that is learned changes."""

import pytest

from fusing import LONG, SLOW_DECODING, migrating, total
from kube import main_container
from running import Job, assert_same_run, spans_of


@pytest.mark.parametrize(
    ("algorithm", "workers"),
    [("grpo", {"trainer": {"replicas": 2}}), ("ppo", {"generation": {"replicas": 2}})],
    ids=["grpo", "ppo"],
)
def test_fused_pods_equal_one_unfused_process(algorithm, workers, new_job, tmp_path, actor_path):
    common = LONG | {"algorithm": {"name": algorithm}}
    unfused = Job(tmp_path / "local", actor_path, **common, fusion={"interStage": False}).run()
    template = main_container(env=[{"name": "PYTHONPATH", "value": "/files"}])

    for mechanism in ("kvCache", "tokens"):
        job = new_job(mechanism.lower(), **common, workers=workers, fusion=migrating(mechanism), podTemplate=template)
        (hook := job.manifest.parent / "sitecustomize.py").write_text(SLOW_DECODING)
        job.submit("--include", hook).reaches("Complete")
        assert_same_run(unfused, job.fetch())
        assert all(line["migrated_samples"] for line in job.metrics)
        assert (total(job, "migrated_kv_bytes") > 0, total(job, "migration_fallbacks")) == (mechanism == "kvCache", 0)
        prefilled = sum(span["args"]["units"] for step in (1, 2) for span in spans_of(job, step, "prefill"))
        assert (prefilled == total(job, "prompt_tokens")) == (mechanism == "kvCache")
        assert total(job, "early_scored_tokens") > 0
