"""A job from start to end: checks, workers, the loop, and the export."""

from collections.abc import Awaitable, Callable, Sequence

from rlhfuse.data.rows import Row, column_names, read_rows
from rlhfuse.destination import Destination
from rlhfuse.errors import JobError, UserError
from rlhfuse.planning.costs import Costs
from rlhfuse.planning.settling import settled
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.preflight import check_models
from rlhfuse.spec.job import RLHFJob
from rlhfuse_services.coordinator.checkpoints import Checkpoints
from rlhfuse_services.coordinator.concurrency import concurrently
from rlhfuse_services.coordinator.fleet import Fleet
from rlhfuse_services.coordinator.loop import TrainingLoop
from rlhfuse_services.coordinator.progress import Progress
from rlhfuse_services.coordinator.prompts import PromptFeed
from rlhfuse_services.coordinator.run_folder import RunFolder
from rlhfuse_services.coordinator.trainers import Trainers
from rlhfuse_services.coordinator.tuner import Tuner


async def run_job(
    job: RLHFJob, destination: Destination, find_workers: Callable[[], Awaitable[Sequence[str]]], progress: Progress
) -> None:
    """Checks come first, so that a mistake shows without a wait for the workers."""
    rows = read_rows(job.spec.data)
    sizes = check_models(job.spec, rows)
    try:
        with RunFolder.claim(destination, job, rows) as folder:
            async with Fleet(job.spec, await find_workers()) as fleet:
                await concurrently([_train(job, rows, sizes, folder, fleet, progress)], fleet.health_watches())
    except OSError as error:
        kind = UserError if isinstance(error, PermissionError) else JobError
        raise kind(f"cannot write the run's folder {destination.path}: {error}") from None


async def _train(
    job: RLHFJob, rows: Sequence[Row], sizes: JobSizes, folder: RunFolder, fleet: Fleet, progress: Progress
) -> None:
    checkpoints = Checkpoints(folder.place.checkpoints)
    position = checkpoints.latest()
    progress.say(f"{job.metadata.name}: loading models on {len(fleet.workers)} worker(s)")
    spec = settled(job.spec, sizes, await fleet.prepare())
    if spec.workers.trainer != job.spec.workers.trainer:
        progress.say("Whole copies of the trained models would not fit, so the trainers shard them")
    started = await fleet.start(spec, column_names(rows))
    tuner = Tuner(spec, Costs.estimated(sizes, fleet.hardware, started.cache_bytes))
    trainers = Trainers(spec, fleet, tuner, started.activation_bytes)
    prompts = await PromptFeed.prepare(spec, rows, started.window, fleet.encode, position.rows_taken, progress.say)
    kept = folder.begin_after(position.step, started.model_fingerprints)
    if position.step:
        await trainers.load_checkpoint(checkpoints.folder(position.step), position.step)
    start = f"resuming after step {position.step}" if position.step else "starting"
    devices = ", ".join(started.devices) + " with vLLM" * spec.uses_vllm
    progress.say(f"{spec.algorithm.name} on {devices}, {start}; writing to {folder.place.path}")

    progress.begin(kept[-1] if kept else None)
    with progress.live():
        await TrainingLoop(spec, fleet, trainers, tuner, prompts, folder, checkpoints, progress).run(position)
    with folder.exporting() as destination:
        await trainers.export(checkpoints.folder(checkpoints.latest().step), destination)
    progress.say(f"Done. The trained model is in {folder.place.model}")
