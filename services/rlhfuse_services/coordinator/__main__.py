import argparse
import asyncio
import signal
import sys
from pathlib import Path

from rlhfuse.destination import Destination
from rlhfuse.errors import exit_status
from rlhfuse.local.lifeline import Lifeline
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator.job import run_job
from rlhfuse_services.coordinator.progress import Progress


def main() -> int:
    parser = argparse.ArgumentParser(description="Trains the RLHFJob that standard input holds as JSON.")
    parser.add_argument("--output", type=Path, required=True, help="the run's folder")
    parser.add_argument("--workers", nargs="+", required=True, help="addresses, in the order of the job's topology")
    arguments = parser.parse_args()
    Lifeline()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # asyncio unwinds on SIGINT
    job = RLHFJob.model_validate_json(sys.stdin.buffer.read())

    async def workers() -> list[str]:
        return list(arguments.workers)

    asyncio.run(run_job(job, Destination(arguments.output, "--output"), workers, Progress(job.spec.training.steps)))
    return 0


sys.exit(exit_status(main))
