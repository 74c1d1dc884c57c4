"""Keeps secrets out of error messages, which end up in logs, samples and a job's status."""

import os
import re

_SECRET_NAME = re.compile("(TOKEN|SECRET|PASSWORD|KEY)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # or USE_TOKEN=true would blank every "true"


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret := value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"${name}")
    return text


def printable(text: str) -> str:
    """An error's text may quote a completion, and a terminal would obey the control codes in it."""
    return "".join(character if character.isprintable() else " " for character in text)
