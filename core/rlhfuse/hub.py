"""Small files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import constants, hf_hub_download, parse_hf_uri
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from rlhfuse.errors import JobError, UserError

ADVICE = "Check the name, the connection and, if it is private or gated, HF_TOKEN."


def kind_of_failure(error: BaseException) -> type[JobError]:
    """A hub that is busy or out of reach may answer next time, so that is no mistake of the user's."""
    if isinstance(error, HfHubHTTPError):
        passing = error.response.status_code == 429 or error.response.status_code >= 500
    else:
        passing = isinstance(error, LocalEntryNotFoundError) and not constants.HF_HUB_OFFLINE
    return JobError if passing else UserError


def download(uri: str, field: str) -> Path:
    try:
        file = parse_hf_uri(uri)
        return Path(hf_hub_download(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision))
    except (OSError, ValueError) as error:
        message = f"{field}: {uri} is not a file that the hub will serve. {ADVICE} ({type(error).__name__})"
        raise kind_of_failure(error)(message) from None
