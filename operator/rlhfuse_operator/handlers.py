"""kopf's part: it watches jobs and their pods. Event handlers alone, so it adds no finalizer or annotation."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kopf

from rlhfuse.cluster.names import GROUP, PLURAL, VERSION
from rlhfuse_operator.api import Api
from rlhfuse_operator.job import JOB_LABEL, UID_LABEL, JobKey
from rlhfuse_operator.reconciler import Reconciler
from rlhfuse_operator.settings import Settings
from rlhfuse_operator.work_queue import PARALLEL_JOBS, WorkQueue

_PODS = ("", "v1", "pods")


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch every CRD and namespace
    settings.watching.label_selectors[_PODS] = f"{JOB_LABEL},{UID_LABEL}"
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 200
    settings.queueing.idle_timeout = 0.5  # until then kopf holds each object's last event
    return settings


def register(api: Api, settings: Settings) -> None:
    queue = WorkQueue(Reconciler(api, settings))

    @kopf.on.startup()
    async def start(**_: Any) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(PARALLEL_JOBS + 2))
        if not await asyncio.to_thread(api.serves_jobs):
            raise kopf.TemporaryError("the RLHFJob CRD is not served yet", delay=2)

    @kopf.on.event(GROUP, VERSION, PLURAL)
    async def on_job(meta: kopf.Meta, **_: Any) -> None:
        queue.poke(JobKey(meta["namespace"], meta["name"]))

    @kopf.on.event(*_PODS)
    async def on_pod(meta: kopf.Meta, **_: Any) -> None:
        api.note_pod_version(meta["resourceVersion"])
        queue.poke(JobKey(meta["namespace"], meta["labels"][JOB_LABEL]))

    @kopf.on.cleanup()
    async def stop(**_: Any) -> None:
        queue.stop()
