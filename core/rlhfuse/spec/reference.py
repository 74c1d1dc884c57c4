"""Prints docs/manifest.md from the spec, so that the two cannot disagree."""

import json
from collections.abc import Iterable, Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhfuse.spec.cluster import ClusterFields
from rlhfuse.spec.diagnostics import sections_in, tag_of
from rlhfuse.spec.job import JobSpec, Metadata
from rlhfuse.spec.pods import PodTemplate, Resources
from rlhfuse.spec.section import Section

_KUBERNETES_OWN = (PodTemplate, Resources)

INTRODUCTION = """\
# Manifest reference

<!-- Generated from core/rlhfuse/spec by `make generate`. -->

A manifest has `apiVersion: rlhfuse.io/v1alpha1`, `kind: RLHFJob`, `metadata` and `spec`, and is at most 256 KiB.
Local paths are relative to the manifest, also when `--set` gives them. An unknown or repeated field is refused.
A step has at most 1,048,576 samples, a job 64 rewards, and a role 1,024 replicas.
A local run ignores the fields marked "Kubernetes"; [Kubernetes](kubernetes.md) shows them in use."""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default is None or isinstance(field.default, Section) else f"`{json.dumps(field.default)}`"


def _place(field: FieldInfo) -> tuple[bool, bool]:
    return not field.is_required(), str(field.description).startswith("Kubernetes")


def _rows(section: type[Section], prefix: str = "", *, nested: bool = True) -> Iterator[str]:
    for field in sorted(section.model_fields.values(), key=_place):
        if field.description:
            values = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            choices = ", ".join(f"`{value}`" for value in values)
            meaning = f"{choices}. {field.description}" if choices else field.description
            yield f"| `{prefix}{field.alias}` | {_default(field)} | {meaning} |"
        for inner in sections_in(field.annotation):
            if nested and inner not in _KUBERNETES_OWN:
                yield from _rows(inner, f"{prefix}{field.alias}.")


def _table(title: str, rows: Iterable[str]) -> str:
    return "\n".join([f"## {title}", "", "| field | default | meaning |", "|---|---|---|", *rows])


def manifest_reference() -> str:
    tables = [_table("`metadata`", _rows(Metadata)), _table("`spec`", _rows(JobSpec, nested=False))]
    for _, field in sorted(JobSpec.model_fields.items(), key=lambda item: item[0] in ClusterFields.model_fields):
        sections = [section for section in sections_in(field.annotation) if section not in _KUBERNETES_OWN]
        for section in sections:
            variant = f": {tag_of(section)}" if len(sections) > 1 else ""
            tables.append(_table(f"`spec.{field.alias}`{variant}", _rows(section)))
    return "\n\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(manifest_reference())
