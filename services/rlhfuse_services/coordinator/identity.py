"""What makes two manifests the same job, so that one may resume the other's folder."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from rlhfuse.data.rows import Row
from rlhfuse.spec.job import RLHFJob

# None of these changes what is learned. The data is compared by its rows instead of its path.
_FREE_TO_CHANGE = {
    "metadata": {"namespace", "labels", "annotations"},
    "spec": {
        "workers": True,
        "fusion": True,
        "data": {"path"},
        "training": {"checkpoint_every", "micro_batch_tokens"},
        "rewards": {"__all__": {"timeout_seconds"}},
    },
}


def data_digest(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.columns], sort_keys=True).encode())
    return digest.hexdigest()


def differences(stored: RLHFJob, given: RLHFJob) -> list[str]:
    exclude: Any = _FREE_TO_CHANGE
    return list(_differing_paths(stored.model_dump(exclude=exclude), given.model_dump(exclude=exclude), ""))


def _differing_paths(stored: Any, given: Any, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored | given:
            yield from _differing_paths(stored.get(key), given.get(key), f"{path}.{key}".removeprefix("."))
    elif stored != given:
        yield path
