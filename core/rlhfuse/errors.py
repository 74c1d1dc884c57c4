"""Failures that are reported as a message rather than a traceback."""

import difflib
import sys
from collections.abc import Callable, Iterable

from rlhfuse.redaction import redact

INTERRUPTED = 130


class JobError(Exception):
    """The job cannot go on, and the message says why."""


class UserError(JobError):
    """The cause lies in the manifest, the data, a model or a reward function."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A clause that offers the choice nearest to `name`, or all of them when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name[:100].casefold(), by_folded, n=1)
    if nearest:
        return f"did you mean '{by_folded[nearest[0]]}'?"
    return f"the choices are {', '.join(by_folded.values())}"


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except JobError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
