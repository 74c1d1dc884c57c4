"""Fused pipelines whose stages lie in two pods, or in one."""

import pytest

from running import Job, assert_same_run, spans_of


@pytest.mark.parametrize(
    ("trainer", "last_stages"),
    [
        ({"replicas": 2}, {"actor": "trainer-1", "critic": "trainer-0"}),
        ({"devicesPerReplica": 2}, {"actor": "trainer-0.1", "critic": "trainer-0.0"}),
    ],
    ids=["two pods", "one pod"],
)
def test_a_pipelined_ppo_job_equals_one_process(trainer, last_stages, new_job, tmp_path, actor_path):
    common = {"algorithm": {"name": "ppo"}, "training": {"promptsPerStep": 8, "microBatchTokens": 16}}
    alone = Job(tmp_path / "local", actor_path, **common).run()
    job = new_job(
        "stages",
        **common,
        workers={
            "trainer": trainer | {"pipelineParallel": 2},
            "generation": {"replicas": 1},
            "weightSync": "broadcast",
        },
    )
    job.submit().reaches("Complete")
    assert_same_run(alone, job.fetch())
    for model, worker in last_stages.items():
        assert {span["worker"] for span in spans_of(job, 2, f"{model} loss")} == {worker}
