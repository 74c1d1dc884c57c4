"""Asks a coordinator how far it has come, so that no pod needs the right to write a job's status."""

import aiohttp
from pydantic import ValidationError
from yarl import URL

from rlhfuse.cluster.names import API_PORT
from rlhfuse.cluster.report import Standing

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_LONGEST_ANSWER = 4096


async def ask_standing(pod_ip: str) -> Standing | None:
    """The pod may run any image, so its answer is bounded and leads nowhere else."""
    url = URL.build(scheme="http", host=pod_ip, port=API_PORT, path="/v1/status")
    try:
        async with aiohttp.request(
            "GET", url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
        ) as answer:
            return Standing.model_validate_json(await answer.content.read(_LONGEST_ANSWER))
    except (aiohttp.ClientError, TimeoutError, ValidationError):
        return None
