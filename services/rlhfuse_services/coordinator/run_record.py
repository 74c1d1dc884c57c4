"""run.json: what makes two manifests the same job, so that one may resume the other's folder."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from pydantic import Field

from rlhfuse.data.rows import Row
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator.stored import Stored

# None of these changes what is learned. Data and models are compared by their content, so they may move.
_FREE_TO_CHANGE: Any = {
    "metadata": {"namespace", "labels", "annotations"},
    "spec": {
        "workers": True,
        "fusion": True,
        "models": True,
        "data": {"path"},
        "training": {"checkpoint_every", "micro_batch_tokens"},
        "rewards": {"__all__": {"path", "timeout_seconds"}},
    },
}


class RunRecord(Stored):
    job: RLHFJob
    data_sha256: str
    model_fingerprints: dict[str, str] = Field(default_factory=dict)
    """Of the weights as loaded, by the model's place in the spec."""
    finished: bool = False
    owner: str | None = None
    """The uid of the RLHFJob that last ran here, if one did."""

    def differences(self, given: "RunRecord") -> list[str]:
        """`given` has no fingerprints until its models are loaded."""
        theirs = given.model_fingerprints
        return [
            *_differing_paths(_learning_settings(self.job), _learning_settings(given.job), ""),
            *["the data's rows"] * (self.data_sha256 != given.data_sha256),
            *(f"the weights of {place}" for place in theirs if theirs[place] != self.model_fingerprints.get(place)),
        ]


def data_digest(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.columns], sort_keys=True).encode())
    return digest.hexdigest()


def _learning_settings(job: RLHFJob) -> dict[str, Any]:
    settings = job.model_dump(exclude=_FREE_TO_CHANGE)
    for reward in settings["spec"]["rewards"]:
        reward["function"] = PurePath(reward.get("function", "")).name
    return settings


def _differing_paths(stored: Any, given: Any, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            yield from _differing_paths(stored.get(key), given.get(key), f"{path}.{key}".removeprefix("."))
    elif stored != given:
        yield path
