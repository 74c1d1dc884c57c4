"""Reads a JSON Lines file of prompts, and names the line of anything wrong with it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from rlhfuse import hub
from rlhfuse.errors import UserError, suggest
from rlhfuse.spec.job import HUB_SCHEME, Data

MAX_ROW_CHARACTERS = 8 << 20
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    prompt: Prompt
    columns: dict[str, Any]
    """Everything but the prompt."""


def read_rows(data: Data) -> list[Row]:
    rows = []
    source = hub.download(data.path, "spec.data.path") if data.path.startswith(HUB_SCHEME) else Path(data.path)
    try:
        # Undecodable bytes pass through as surrogates, so that the row that holds them can be named.
        with source.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line, text in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
                if text.strip():
                    rows.append(_parse_row(text, line, data))
    except OSError as error:
        raise UserError(f"spec.data.path: cannot read {data.path}: {error.strerror}") from None
    if not rows:
        raise UserError(f"spec.data.path: {data.path} has no rows")
    return rows


def column_names(rows: Iterable[Row]) -> list[str]:
    """Those that any row has."""
    return list(dict.fromkeys(name for row in rows for name in row.columns))


def _parse_row(text: str, line: int, data: Data) -> Row:
    try:
        columns = _parse_object(text)
        prompt = columns.pop(_find_column(columns, data.prompt_column))
        _clean_prompt(prompt)
    except ValueError as error:
        raise UserError(f"{data.path}, line {line}: {error}") from None
    return Row(line, prompt, columns)


def _parse_object(text: str) -> dict[str, Any]:
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
    expected = "the file should be JSON Lines, with one object on each line"
    try:
        columns = from_json(text.encode())
    except UnicodeEncodeError:
        raise ValueError(f"not UTF-8 text; {expected}, saved as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON ({str(error).partition(' at line')[0]}); {expected}") from None
    if not isinstance(columns, dict):
        raise ValueError(f"not a JSON object; {expected}")
    return columns


def _find_column(columns: dict[str, Any], wanted: str) -> str:
    if wanted in columns:
        return wanted
    alike = [name for name in columns if name.strip().casefold() == wanted.casefold()]
    if len(alike) != 1:
        hint = f"; set spec.data.promptColumn ({suggest(wanted, columns)})" if columns else ""
        raise ValueError(f"no column '{wanted}'{hint}")
    return alike[0]


def _clean_prompt(prompt: object) -> None:
    if not isinstance(prompt, str | list):
        raise ValueError(f"the prompt should be text or a list of messages, not {json.dumps(prompt)[:40]}")
    if not prompt:
        raise ValueError("the prompt is empty")
    for number, message in enumerate(prompt if isinstance(prompt, list) else [], start=1):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise ValueError(f"message {number} of the prompt should have 'role' and 'content', both text")
        # Chat templates match roles exactly, and many drop or mislabel a message from "User" without a word.
        if (role := message["role"].strip().casefold()) in _STANDARD_ROLES:
            message["role"] = role
