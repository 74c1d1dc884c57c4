"""Packs the small files beside a manifest into a ConfigMap, and points the manifest at them."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from rlhfuse.cluster.imports import with_imports
from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import STORAGE_MOUNT
from rlhfuse.data.rows import read_rows
from rlhfuse.errors import UserError
from rlhfuse.spec.cluster import Files
from rlhfuse.spec.job import RLHFJob
from rlhfuse.spec.loading import is_local_model, local_path
from rlhfuse.spec.paths import map_paths

MAX_BUNDLE_BYTES = 1 << 20  # Kubernetes' limit on a ConfigMap
MAX_BUNDLE_FILES = 256
_ON_THE_CLAIM = f"put it on the job's claim and give its path under {STORAGE_MOUNT}, or name it on the hub"


def bundle(job: RLHFJob, folder: Path, included: Sequence[Path]) -> tuple[RLHFJob, Object | None]:
    """Absolute paths are the pods' own, and stay as they are. So does a job that names its own ConfigMap."""
    if job.spec.files:
        if included:
            raise UserError("--include cannot add to the ConfigMap that spec.files names")
        return job, None
    named = _named_files(job, folder)
    files = {*named.values(), *(_existing(path, "--include") for path in included)}
    files |= {module for file in named.values() if file.suffix == ".py" for module in with_imports(file)}
    if not files:
        return job, None
    _check_size(files)
    if data := named.get("spec.data.path"):
        read_rows(job.spec.data.model_copy(update={"path": str(data)}))

    root = Path(os.path.commonpath([file.parent for file in files]))
    places = {file: file.relative_to(root).as_posix() for file in sorted(files)}
    keys = {file: f"{index}-{re.sub(r'[^-._a-zA-Z0-9]', '_', file.name)[-200:]}" for index, file in enumerate(places)}
    contents = {keys[file]: base64.b64encode(file.read_bytes()).decode() for file in places}
    items = [{"key": keys[file], "path": place} for file, place in places.items()]
    # Named by content, so that a second submit cannot change the files under a running job.
    name = f"{job.metadata.name}-{hashlib.sha256(json.dumps([contents, items]).encode()).hexdigest()[:10]}"

    job = map_paths(job, file=lambda path, field: places[named[field]] if field in named else path, model=_unchanged)
    spec = job.spec.model_copy(update={"files": Files.model_validate({"configMapName": name, "items": items})})
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
    return job.model_copy(update={"spec": spec}), head | {"immutable": True, "binaryData": contents}


def _unchanged(path: str, _: str) -> str:
    return path


def _existing(path: Path, field: str) -> Path:
    if not path.is_file():
        raise UserError(f"{field}: there is no file {path}")
    return path.resolve()


def _named_files(job: RLHFJob, folder: Path) -> dict[str, Path]:
    named = {}

    def note_file(path: str, field: str) -> str:
        if not path.startswith("/"):
            named[field] = _existing(local_path(folder, path), field)
        return path

    def check_model(path: str, field: str) -> str:
        if not path.startswith("/") and is_local_model(folder, path):
            raise UserError(f"{field}: {path} is a folder on this machine, which pods cannot see; {_ON_THE_CLAIM}")
        return path

    map_paths(job, file=note_file, model=check_model)
    return named


def _check_size(files: set[Path]) -> None:
    sizes = {file: file.stat().st_size for file in files}
    if sum(sizes.values()) > MAX_BUNDLE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise UserError(
            f"the job's files have {sum(sizes.values()):,} bytes, and a ConfigMap holds {MAX_BUNDLE_BYTES:,}. "
            f"The largest is {largest}; {_ON_THE_CLAIM}"
        )
    if len(files) > MAX_BUNDLE_FILES:
        raise UserError(f"the job has {len(files):,} files, and the limit is {MAX_BUNDLE_FILES}; put them in an image")
