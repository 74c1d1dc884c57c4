"""The coordinator's HTTP API."""

import json

import pytest
from fastapi.testclient import TestClient

from rlhfuse.destination import Destination
from rlhfuse_services.coordinator.pod.api import create_app
from rlhfuse_services.coordinator.progress import Progress

TOKEN = {"Authorization": "Bearer right"}


@pytest.fixture
def progress():
    return Progress(9)


@pytest.fixture
def client(tmp_path, progress):
    run = Destination(tmp_path, "--output")
    run.samples.mkdir()
    run.metrics.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st')
    for step in (1, 2, 3):
        run.samples_of(step).write_text("".join(json.dumps({"of": step, "member": i}) + "\n" for i in range(3)))
    return TestClient(create_app(run, progress, "right"))


def test_it_serves_finished_steps_of_this_run_only(client, progress):
    waiting = {"step": 0, "reward": None, "kl": None, "has_begun": False, "unreachable": ""}
    assert client.get("/v1/status").json() == waiting
    assert [client.get(path, headers=TOKEN).json() for path in ("/v1/metrics", "/v1/samples")] == [[], []]

    progress.begin({"step": 2, "reward_mean": 0.5, "kl": float("inf")})
    assert client.get("/v1/status").json() == waiting | {"step": 2, "reward": 0.5, "has_begun": True}
    assert client.get("/v1/metrics", headers=TOKEN).json() == [{"step": 1}, {"step": 2}]
    assert client.get("/v1/metrics?offset=1", headers=TOKEN).json() == [{"step": 2}]
    assert client.get("/v1/samples?offset=1&limit=1", headers=TOKEN).json() == [{"of": 2, "member": 1}]
    assert client.get("/v1/samples?step=1", headers=TOKEN).json()[0] == {"of": 1, "member": 0}
    assert client.get("/v1/samples?step=3", headers=TOKEN).status_code == 404
    assert client.get("/v1/samples?limit=1001", headers=TOKEN).status_code == 422


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}])
def test_every_path_but_the_status_needs_the_token(client, headers):
    paths = client.get("/openapi.json").json()["paths"]
    codes = {path: client.get(path, headers=headers).status_code for path in paths}
    assert codes == {"/v1/status": 200, "/v1/metrics": 401, "/v1/samples": 401}
