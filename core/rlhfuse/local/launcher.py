"""`rlhfuse run`: starts the workers and the coordinator on loopback, and leaves none of them behind."""

import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

from rlhfuse.errors import JobError, UserError
from rlhfuse.local.process import LocalProcess
from rlhfuse.planning.topology import PROCESS_ENVIRONMENT, TOKEN_VARIABLE, plan_workers
from rlhfuse.spec.job import RLHFJob

LOOPBACK = "127.0.0.1"
MAX_LOCAL_WORKERS = 32
_TRAIN_EXTRA = ("torch", "transformers", "grpc", "grpc_health", "psutil", "rich", "xxhash")


def run_locally(job: RLHFJob, output: Path) -> int:
    if missing := [name for name in _TRAIN_EXTRA if not find_spec(name)]:
        raise UserError(f"training needs {', '.join(missing)}: install rlhfuse with its [train] extra")
    plans = plan_workers(job.spec.workers)
    if len(plans) > MAX_LOCAL_WORKERS:
        raise UserError(f"spec.workers: asks for {len(plans)} workers; a local run starts {MAX_LOCAL_WORKERS} at most")
    environment = _environment()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with ExitStack() as running:
            workers, (*firsts, devices) = [], accumulate((plan.devices for plan in plans), initial=0)
            for index, plan in zip(firsts, plans, strict=True):
                arguments = ["--host", LOOPBACK, "--local-index", str(index), "--local-count", str(devices)]
                workers.append(LocalProcess(plan.name, "rlhfuse_services.worker", arguments, environment))
                running.callback(workers[-1].stop)
                workers[-1].send_input("")
            addresses = [f"{LOOPBACK}:{worker.read_port()}" for worker in workers]
            arguments = ["--output", str(output), "--workers", *addresses]
            coordinator = LocalProcess("the coordinator", "rlhfuse_services.coordinator", arguments, environment)
            running.callback(coordinator.stop, grace_seconds=2)  # time to give the terminal its cursor back
            coordinator.send_input(job.without_cluster_fields().model_dump_json())
            return _supervise(coordinator, workers)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise


def _environment() -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    fixed = {TOKEN_VARIABLE: secrets.token_hex(32), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {**PROCESS_ENVIRONMENT, **os.environ, **fixed}


def _supervise(coordinator: LocalProcess, workers: Sequence[LocalProcess]) -> int:
    while True:
        status = coordinator.process.poll()
        if status == 0:
            return 0
        for worker in workers:
            if worker.process.poll() is not None:
                raise JobError(worker.describe_exit())
        if status is not None:
            if status < 0:
                raise JobError(coordinator.describe_exit())
            return status
        time.sleep(0.05)
