"""The coordinator's HTTP API. It reads the run's folder from a thread of its own, so it never holds up a step."""

import hmac
import json
import threading
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from rlhfuse.cluster.names import API_PORT
from rlhfuse.cluster.report import Standing
from rlhfuse.destination import Destination
from rlhfuse_services.coordinator.progress import Progress

MAX_LINES = 1000
Lines = list[dict[str, Any]]
Limit = Annotated[int, Query(ge=1, le=MAX_LINES, description="The most lines to return.")]
Skip = Annotated[int, Query(ge=0, lt=2**31, description="Lines to skip.")]


def create_app(run: Destination, progress: Progress, token: str) -> FastAPI:
    app = FastAPI(title="rlhfuse coordinator", version=version("rlhfuse"), redoc_url=None)

    def check_token(offered: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not hmac.compare_digest(offered.credentials.encode(), token.encode()):
            raise HTTPException(401, "this is not the job's token", {"WWW-Authenticate": "Bearer"})

    @app.get("/v1/status")
    async def status() -> Standing:
        """How far training has come. It needs no token."""
        return progress.standing

    @app.get("/v1/metrics", dependencies=[Depends(check_token)])
    def metrics(offset: Skip = 0, limit: Limit = MAX_LINES) -> Lines:
        """The lines of metrics.jsonl, from step `offset` + 1."""
        return _read(run.metrics, offset, min(offset + limit, progress.standing.step))

    @app.get("/v1/samples", dependencies=[Depends(check_token)], responses={404: {"description": "No such step."}})
    def samples(step: Annotated[int | None, Query(ge=1)] = None, offset: Skip = 0, limit: Limit = 100) -> Lines:
        """A step's samples; by default the newest step's."""
        finished = progress.standing.step
        if step and step > finished:
            raise HTTPException(404, f"{finished} step(s) have finished")
        return _read(run.samples_of(step or finished), offset, offset + limit) if finished else []

    return app


def _read(file: Path, start: int, stop: int) -> Lines:
    if start >= stop:
        return []
    with file.open("rb") as lines:
        return [json.loads(line) for line in islice(lines, start, stop)]


def serve_in_background(app: FastAPI, host: str) -> None:
    # `kubectl port-forward` arrives on loopback, so the pod's own address is not enough.
    everywhere = "::" if ":" in host else "0.0.0.0"
    config = uvicorn.Config(app, everywhere, API_PORT, log_level="warning", limit_concurrency=64)
    threading.Thread(target=uvicorn.Server(config).run, daemon=True).start()
