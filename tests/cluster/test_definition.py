"""The CRD on a real API server, with pydantic as the oracle."""

import json
import random
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from pydantic import ValidationError

import kube
from kube import Refused, get, kubectl, main_container
from making import EXAMPLES, merged
from rlhfuse.spec.job import RLHFJob
from rlhfuse.spec.loading import read_job
from rlhfuse_operator.status import Condition, Failure, JobStatus, Output
from stored import manifest

ALGORITHMS = ["grpo", "ppo", "rloo", "reinforce"]
# Each is right beside some algorithms or neighbours and wrong beside others, or stands at the edge of a bound.
TRAINERS = [
    {"pipelineParallel": 2},
    {"replicas": 2, "devicesPerReplica": 2, "pipelineParallel": 2, "tensorParallel": 2},
    {"replicas": 1024, "devicesPerReplica": 2},
    *({"replicas": 6, "tensorParallel": 2, "critic": {"tensorParallel": tensor}} for tensor in (1, 3, 4, 6)),
    *({"replicas": 2, "backend": name, "critic": {"tensorParallel": 2}} for name in ("torch", "megatron")),
    *({"replicas": 2, "fullySharded": True} | more for more in ({}, {"backend": "megatron"}, {"pipelineParallel": 2})),
    {"replicas": 2, "fullySharded": False, "critic": {"pipelineParallel": 2}},
]
CHANGES = [
    {},
    *({"algorithm": {"groupSize": size}} for size in (0, 1, 2)),
    {"algorithm": {"gamma": 0.9}},
    {"algorithm": {"klCoefficient": 0}, "models": {"reference": {"path": "org/other"}}},
    {"models": {"reference": {"path": "org/other"}}},
    {"models": {"critic": {"path": "org/other"}}},
    {"algorithm": {"dynamicSampling": {}}},
    *({"algorithm": {"overlongPenalty": {"bufferTokens": tokens}}} for tokens in (256, 257)),
    {"training": {"criticLearningRate": 1e-5}},
    *({"training": {"miniBatches": count}} for count in (4, 5, 17, 33)),
    *({"training": {"promptsPerStep": count}} for count in (1, 1 << 17, 1 << 19)),
]
OTHER_CHANGES = [
    {"algorithm": {"name": "dpo"}},
    {"trainig": {}},
    {"training": {"steps": 2**31}},
    {"training": {"steps": True}},
    {"training": {"maxGradNorm": None, "seed": 2**63 - 1, "learningRate": 1}},
    *({"training": {"adamBeta1": decay}} for decay in (0, 1)),
    *({"sampling": {"topP": share}} for share in (0, 1, 1.1)),
    {"sampling": {"topK": None}},
    {"rewards": []},
    *({"rewards": [{"type": "python", "function": name}]} for name in ("a.py", ":f", "a.py:1f", "c:/a.py:größe")),
    {"rewards": [{"type": "python"}]},
    {"rewards": [{"type": "python", "function": "a:f", "label": "x"}]},
    {"rewards": [{"type": "model", "path": "org/judge", "weight": -1}] * 64},
    {"rewards": [{"type": "model", "path": "org/judge"}] * 65},
    {"rewards": [{"type": "model", "function": "a:f"}]},
    {"rewards": [{"type": "model", "path": "org/judge", "timeoutSeconds": 3}]},
    *({"workers": {"reward": {"replicas": count, "resources": {}}}} for count in (0, 1, 1025)),
    *({"workers": {"generation": {"tensorParallel": 2, "replicas": n, "engine": "vllm"}}} for n in (0, 1)),
    {"workers": {"generation": {"tensorParallel": 2, "replicas": 1}}},
    *({"workers": {"generation": {"engine": "vllm"}}, "sampling": {"temperature": t}} for t in (0.001, 0.01, 2, 2.5)),
    *({"workers": {"trainer": trainer}} for trainer in TRAINERS),
    *({"coordinator": {"resources": {"limits": {"cpu": cpu}}}} for cpu in (0.5, 2, "500m", "lots", -1)),
    *({"storage": {"path": path}} for path in ("a/.b", "../a", "/a", "a/../../b", ".")),
    {"podTemplate": main_container(env=[{"name": "A", "value": "b"}], securityContext={"runAsUser": 7})},
    {"podTemplate": {"spec": {"containers": [{"name": "trainer"}]}}},
    {"podTemplate": {"nodeSelector": {}}},
    {"backoffLimit": -1},
]


def test_the_api_server_and_pydantic_agree(installed):
    cases = [merged({"algorithm": {"name": name}}, change) for name in ALGORITHMS for change in CHANGES]
    draw = random.Random(0)
    cases += [*OTHER_CHANGES, *(merged(draw.choice(cases), draw.choice(CHANGES)) for _ in range(40))]
    verdicts = set()
    for case in cases:
        try:
            expected = RLHFJob.model_validate(manifest(case)).spec
        except ValidationError:
            expected = None
        try:
            stored = json.loads(kubectl("create", "--dry-run=server", "-f-", "-ojson", given=manifest(case)))["spec"]
        except Refused as refusal:
            assert expected is None, (case, str(refusal))
            assert "evaluating rule" not in str(refusal)
        else:
            assert RLHFJob.model_validate(manifest({}) | {"spec": stored}).spec == expected, case
            assert stored["training"]["checkpointEvery"] == 10
        verdicts.add(expected is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_kubectl_reads_an_example_as_rlhfuse_does(installed, example):
    stored = json.loads(kubectl("apply", "--dry-run=server", "-f", example, "-ojson"))
    assert RLHFJob.model_validate(manifest({}) | {"spec": stored["spec"]}).spec == read_job(example).spec


def test_a_refusal_names_the_field(installed):
    with pytest.raises(Refused, match=r"spec\.algorithm\.gamma: .*is only for name: ppo"):
        kubectl("create", "-f-", given=manifest({"algorithm": {"gamma": 1}}))
    with pytest.raises(Refused, match="63 characters"):
        kubectl("create", "-f-", given=manifest({}, "x" * 64))


def test_what_may_be_edited_and_when(new_job):
    job = new_job(podTemplate={"spec": {"nodeSelector": {"no": "node"}}}).submit()
    job.reaches("Starting")
    fixed = [{"training": {"steps": 9}}, {"storage": {"path": "x"}}, {"models": {"reference": {"path": "a/b"}}}]
    layouts = [{"workers": {"trainer": {"replicas": 2}}}, {"podTemplate": {"spec": {"nodeSelector": {"no": "x"}}}}]
    for change in [*fixed, *layouts, {"podTemplate": None}]:
        with pytest.raises(Refused, match=rf"spec\.{next(iter(change))}: "):
            job.patch(**change)
    job.patch(backoffLimit=9, activeDeadlineSeconds=900, ttlSecondsAfterFinished=9, suspend=True)
    job.reaches("Suspended")
    for change in fixed:
        with pytest.raises(Refused, match="cannot change"):
            job.patch(**change)
    for change in layouts:
        job.patch(**change)
    assert job.reaches(observedGeneration=4)["conditions"][0]["observedGeneration"] == 4


def test_every_status_field_reads_back(new_job):
    job, now = new_job(suspend=True).submit(), datetime(2027, 1, 2, tzinfo=UTC)
    job.reaches("Suspended")
    words = {"reason": "Why", "message": "text"}
    times = dict.fromkeys(("attempt_start_time", "retry_time", "queued_time", "start_time", "completion_time"), now)
    numbers = {"observed_generation": 1, "step": 2, "reward": -0.5, "kl": 1e-9, "restarts": 3, "attempt": 4}
    status = JobStatus(
        phase="Failed",
        conditions=[Condition(type="Failed", status="True", last_transition_time=now, observed_generation=1, **words)],
        last_failure=Failure(attempt=1, time=now, **words),
        output=Output(claim_name="a", path="b", image="c", access={"tolerations": [{"operator": "Exists"}]}),
        **{"pods_created": True, "coordinator_pod": "d", "secret_name": "e"} | times | numbers,
    )
    assert status.model_fields_set == set(JobStatus.model_fields)
    written = status.model_dump(mode="json")
    kubectl("patch", "rlhfjob", job.name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": written}))
    assert job.status == written


def test_explain_describes_every_field(installed):
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield from [f"{path}.{name}"] * ("description" not in field)
            yield from undescribed(field, f"{path}.{name}")

    assert not list(undescribed(get("crd/rlhfjobs.rlhfuse.io")["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))
    explained = kube.eventually(lambda: kubectl("explain", "rlhfjob.spec.algorithm.groupSize"))
    assert "grpo: Completions sampled for each prompt. Default: 8." in explained


def test_the_crd_is_upgraded_with_the_chart(installed, tmp_path):
    chart = Path(shutil.copytree(kube.ROOT / "charts" / "rlhfuse", tmp_path / "chart"))
    definition = chart / "files" / "rlhfjobs.yaml"
    definition.write_text(definition.read_text().replace("- rlhf\n", "- rlhf\n    - newer\n"))
    try:
        kube.install_chart(chart=chart)
        assert get("crd/rlhfjobs.rlhfuse.io")["spec"]["names"]["shortNames"] == ["rlhf", "newer"]
    finally:
        kube.install_chart()
    with pytest.raises(Refused, match="netwokPolicy"):
        kube.install_chart("jobs.netwokPolicy=false")
