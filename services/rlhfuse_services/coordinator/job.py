"""A job from start to end: checks, workers, the loop, and the export."""

from collections.abc import Sequence
from pathlib import Path

from rlhfuse.data.rows import Row, column_names, read_rows
from rlhfuse.errors import JobError
from rlhfuse.preflight import check_models
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator.checkpoints import Checkpoints
from rlhfuse_services.coordinator.fleet import Fleet, concurrently
from rlhfuse_services.coordinator.loop import TrainingLoop
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.prompts import PromptFeed
from rlhfuse_services.coordinator.run_folder import RunFolder


async def run_job(job: RLHFJob, output: Path, addresses: Sequence[str]) -> None:
    rows = read_rows(job.spec.data)
    check_models(job.spec, rows)
    try:
        with RunFolder.claim(output, job, rows) as folder:
            async with Fleet(job.spec, addresses) as fleet:
                await concurrently([_train(job, rows, folder, fleet)], watching=fleet.health_watches())
    except OSError as error:
        raise JobError(f"cannot write the run's folder {output}: {error}") from None


async def _train(job: RLHFJob, rows: Sequence[Row], folder: RunFolder, fleet: Fleet) -> None:
    spec, progress = job.spec, Progress(job.spec.training.steps)
    checkpoints = Checkpoints(folder.checkpoints)
    position = checkpoints.latest()
    progress.say(f"{job.metadata.name}: loading models on {len(fleet.workers)} worker(s)")
    started = await fleet.start(column_names(rows))
    prompts = await PromptFeed.prepare(spec, rows, started.window, fleet.encode, position.rows_taken, progress.say)
    folder.begin_after(position.step, started.model_fingerprints)
    if position.step:
        await fleet.load_checkpoint(checkpoints.folder(position.step), position.step)
    start = f"resuming after step {position.step}" if position.step else "starting"
    progress.say(f"{spec.algorithm.name} on {', '.join(started.devices)}, {start}; writing to {folder.path}")

    with progress.live(position.step):
        await TrainingLoop(spec, fleet, prompts, folder, checkpoints, progress).run(position)
    with folder.exporting() as destination:
        await fleet.export(destination)
    progress.say(f"Done. The trained model is in {folder.model}")
