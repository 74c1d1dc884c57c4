"""Turns pydantic's errors into lines that name a field by its path in the manifest."""

import reprlib
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlhfuse.errors import suggest
from rlhfuse.spec.job import RLHFJob
from rlhfuse.spec.section import Contradiction, Section

MOST_PROBLEMS_SHOWN = 20


def describe(error: ValidationError) -> list[str]:
    return [_describe_problem(problem) for problem in error.errors()[:MOST_PROBLEMS_SHOWN]]


def sections_in(annotation: Any) -> list[type[Section]]:
    """The sections that a field can hold, seen through lists, unions and optionals."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def tag_of(section: type[Section]) -> str:
    """The `name` or `type` that picks this section out of its union."""
    return str(get_args(section.model_fields["type" if "type" in section.model_fields else "name"].annotation)[0])


def _fields(section: type[Section]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def _follow(location: Sequence[str | int]) -> tuple[str, type[Section]]:
    """The path as the user wrote it, without pydantic's union tags, and the section that holds its last field."""
    path = ""
    holder: type[Section] = RLHFJob
    candidates = [holder]
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        elif len(candidates) > 1:
            candidates = [section for section in candidates if tag_of(section) == part]
        else:
            path += f".{part}"
            holder = candidates[0] if candidates else holder
            candidates = sections_in(_fields(holder).get(part))
    return path.removeprefix("."), holder


def _describe_problem(problem: ErrorDetails) -> str:
    path, holder = _follow(problem["loc"])
    context = problem.get("ctx", {})
    tag_field = context.get("discriminator", "").strip("'")
    match problem["type"]:
        case "extra_forbidden":
            return f"{path}: unknown field; {suggest(str(problem['loc'][-1]), _fields(holder))}"
        case "missing":
            return f"{path}: is required"
        case "union_tag_not_found":
            return f"{path}.{tag_field}: is required"
        case "union_tag_invalid":
            tags = context["expected_tags"].replace("'", "").split(", ")
            return f"{path}.{tag_field}: unknown value {reprlib.repr(context['tag'])}; {suggest(context['tag'], tags)}"
        case "value_error" if isinstance(context["error"], Contradiction):
            return f"{path}.{context['error'].field}: {context['error']}"
        case "model_type" | "model_attributes_type":
            reason = "should be a mapping of fields"
        case _:
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{path}: {reason} (got {reprlib.repr(problem['input'])})"
