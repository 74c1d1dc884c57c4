"""The format version of what a run stores."""

import json
from pathlib import Path
from typing import Any

from rlhfuse.errors import UserError

FORMAT_VERSION = 1


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by rlhfuse: {error!r}") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this rlhfuse reads {FORMAT_VERSION}; upgrade it")
    return stored
