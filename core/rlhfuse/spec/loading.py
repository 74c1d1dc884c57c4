"""Reads a manifest file, applies `--set` overrides, and anchors its local paths."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from rlhfuse.errors import UserError
from rlhfuse.spec.diagnostics import describe
from rlhfuse.spec.job import RLHFJob
from rlhfuse.spec.paths import is_surely_folder, map_paths

MAX_MANIFEST_BYTES = 256 * 1024


def load_job(path: Path, overrides: Sequence[str] = ()) -> RLHFJob:
    """With its local paths made absolute."""
    folder = path.absolute().parent

    def anchor(file: str, _: str) -> str:
        return str(local_path(folder, file).resolve())

    with following_paths(path):
        return map_paths(
            read_job(path, overrides),
            file=anchor,
            model=lambda name, field: anchor(name, field) if is_local_model(folder, name) else name,
        )


def local_path(folder: Path, path: str) -> Path:
    return folder / (Path.home() / path[2:] if path.startswith("~/") else path)


def is_local_model(folder: Path, name: str) -> bool:
    return is_surely_folder(name) or local_path(folder, name).is_dir()


@contextmanager
def following_paths(manifest: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{manifest} holds a path that cannot be followed: {error!s:.300}") from None


def read_job(path: Path, overrides: Sequence[str] = ()) -> RLHFJob:
    """With its paths as they were written."""
    document = _read_document(path)
    for override in overrides:
        _apply_override(document, override)
    try:
        return RLHFJob.model_validate(document)
    except ValidationError as error:
        raise UserError("\n  ".join([f"{path} is not a valid RLHFJob", *describe(error)])) from None


def _parse(source: bytes | str, origin: str) -> list[Any]:
    try:
        return list(YAML(typ="safe", pure=True).load_all(source))
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None


def _read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the manifest {path}: {error.strerror}") from None
    if len(source) > MAX_MANIFEST_BYTES:
        raise UserError(f"{path} is larger than a manifest may be ({MAX_MANIFEST_BYTES // 1024} KiB)")
    documents = [document for document in _parse(source, str(path)) if document is not None]
    if len(documents) != 1:
        raise UserError(f"{path} should hold one manifest, and holds {len(documents)}")
    if not isinstance(documents[0], dict):
        raise UserError(f"{path} should be a mapping with apiVersion, kind, metadata and spec")
    return documents[0]


def _apply_override(document: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UserError(f"--set {override}: should look like training.steps=3")
    keys = path.replace("[", ".").replace("]", "").split(".")
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    value = next(iter(_parse(text, f"the value of --set {path}")), None)
    document[keys[0]] = _with_value(document.get(keys[0]), keys[1:], value, path)


def _with_value(node: Any, keys: Sequence[str], value: Any, path: str) -> Any:
    """A changed copy, since a YAML alias may share `node` with another field."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(node, list):
        if not key.isdecimal() or int(key) >= len(node):
            raise UserError(f"--set {path}: '{key}' is not an index into a list of {len(node)}")
        return [_with_value(item, rest, value, path) if index == int(key) else item for index, item in enumerate(node)]
    if node is not None and not isinstance(node, dict):
        raise UserError(f"--set {path}: '{key}' lies inside a value that has no fields")
    fields = node or {}
    return fields | {key: _with_value(fields.get(key), rest, value, path)}
