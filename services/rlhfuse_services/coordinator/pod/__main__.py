import argparse
import asyncio
import sys
from pathlib import Path

from rlhfuse.cluster.names import FILES_MOUNT
from rlhfuse.cluster.report import LastWords
from rlhfuse.destination import Destination
from rlhfuse.errors import UserError, exit_status
from rlhfuse.spec.job import RLHFJob
from rlhfuse.spec.paths import map_paths
from rlhfuse_services.coordinator.job import run_job
from rlhfuse_services.coordinator.pod.api import create_app, serve_in_background
from rlhfuse_services.coordinator.pod.discovery import find_workers
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.run_folder import AlreadyFinished
from rlhfuse_services.wire.settings import job_token

_TERMINATION_MESSAGE = Path("/dev/termination-log")


def _check_sent(path: str, field: str) -> str:
    if Path(path).is_relative_to(FILES_MOUNT) and not Path(path).exists():
        raise UserError(
            f"{field}: cannot read {path}: relative paths come from the ConfigMap of spec.files, or else NAME-files, "
            "which is missing or has no such file. `rlhfuse submit` sends a manifest with its files"
        )
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description="Trains an RLHFJob on the pods that the operator made for it.")
    parser.add_argument("--job", type=Path, required=True, help="a file that holds the job as JSON")
    parser.add_argument("--uid", required=True, help="the job's identity in the cluster")
    parser.add_argument("--output", type=Path, required=True, help="the run's folder")
    parser.add_argument("--host", required=True, help="this pod's address")
    parser.add_argument("--worker-hosts", required=True, help="a worker's DNS name, with {} for the worker's own")
    arguments = parser.parse_args()

    job = RLHFJob.model_validate_json(arguments.job.read_bytes())
    progress = Progress(job.spec.training.steps)
    destination = Destination(arguments.output, "spec.storage.path", owner=arguments.uid)
    serve_in_background(create_app(destination, progress, job_token()), arguments.host)
    failure = None
    try:
        map_paths(job, file=_check_sent, model=_check_sent)
        asyncio.run(
            run_job(job, destination, lambda: find_workers(job.spec, arguments.worker_hosts, progress), progress)
        )
    except AlreadyFinished as finished:  # an earlier attempt's pod was lost before its success was seen
        progress.begin(finished.last_line)
    except Exception as error:
        failure = error
        raise
    finally:
        _TERMINATION_MESSAGE.write_text(LastWords.of(progress.standing, failure).model_dump_json(), encoding="utf-8")
    return 0


sys.exit(exit_status(main))
