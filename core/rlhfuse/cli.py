"""The `rlhfuse` command. Commands import what they need when they run, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rlhfuse.errors import exit_status


def _run(arguments: argparse.Namespace) -> int:
    from rlhfuse.local.launcher import run_locally
    from rlhfuse.spec.loading import load_job

    job = load_job(arguments.manifest, arguments.set)
    return run_locally(job, (arguments.output or Path("runs", job.metadata.name)).absolute())


def _validate(arguments: argparse.Namespace) -> int:
    from rlhfuse.data.rows import read_rows
    from rlhfuse.preflight import check_models, check_reward_functions
    from rlhfuse.spec.loading import load_job

    spec = load_job(arguments.manifest, arguments.set).spec
    rows = read_rows(spec.data)
    check_models(spec, rows)
    check_reward_functions(spec, rows)
    samples = spec.training.prompts_per_step * spec.algorithm.group_size
    print(
        f"{arguments.manifest} is valid: {spec.algorithm.name} on {len(rows):,} rows, "
        f"{spec.training.steps:,} steps of {samples:,} samples"
    )
    return 0


def _plan(arguments: argparse.Namespace) -> int:
    from rlhfuse.plan.command import Options, print_plan

    options = Options(arguments.workers, arguments.from_run, arguments.device, arguments.median_tokens)
    print_plan(arguments.manifest, arguments.set, options)
    return 0


def _schedule(arguments: argparse.Namespace) -> int:
    from rlhfuse.schedule.command import Options, write_schedule

    options = Options(
        arguments.output,
        arguments.svg,
        arguments.seconds,
        arguments.max_memory,
        arguments.split_backward,
        arguments.seed,
    )
    write_schedule(arguments.problem, options)
    return 0


def _submit(arguments: argparse.Namespace) -> int:
    from rlhfuse.cluster.bundle import bundle
    from rlhfuse.cluster.kubectl import Kubectl
    from rlhfuse.cluster.submit import print_objects, submit
    from rlhfuse.spec.loading import following_paths, read_job

    with following_paths(arguments.manifest):
        job = read_job(arguments.manifest, arguments.set)
        job, config_map = bundle(job, arguments.manifest.absolute().parent, arguments.include)
    if arguments.dry_run:
        print_objects(job, config_map, arguments.namespace)
    else:
        submit(job, config_map, Kubectl(arguments.context, arguments.namespace))
    return 0


def _fetch(arguments: argparse.Namespace) -> int:
    from rlhfuse.cluster.fetch import Source, fetch
    from rlhfuse.cluster.kubectl import Kubectl

    output = (arguments.output or Path("runs", arguments.name)).absolute()
    kubectl = Kubectl(arguments.context, arguments.namespace)
    fetch(
        Source(arguments.name, arguments.claim, arguments.image),
        output,
        kubectl,
        with_checkpoints=arguments.checkpoints,
    )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlhfuse", description="Train a language model from an RLHFJob manifest.")
    parser.add_argument("--version", action="version", version=f"rlhfuse {version('rlhfuse')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    manifest = argparse.ArgumentParser(add_help=False)
    manifest.add_argument("manifest", type=Path, metavar="JOB.yaml")
    manifest.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="override fields of the spec, as in training.steps=3 or rewards.0.weight=2",
    )

    run = commands.add_parser("run", parents=[manifest], help="train on this machine, or resume an unfinished run")
    run.add_argument("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/NAME)")
    run.set_defaults(command=_run)
    validate = commands.add_parser("validate", parents=[manifest], help="check a manifest and its data")
    validate.set_defaults(command=_validate)
    plan = commands.add_parser(
        "plan", parents=[manifest], help="predict step time and memory, and recommend a layout, from a short run"
    )
    plan.add_argument(
        "--workers", "--devices", type=int, metavar="N", help="how many devices to share out (default: the manifest's)"
    )
    plan.add_argument(
        "--from-run", type=Path, metavar="DIR", help="use this run's timings and lengths, and run nothing"
    )
    plan.add_argument(
        "--device",
        type=float,
        nargs=4,
        metavar=("TFLOPS", "MEMORY_GB", "MEMORY_GB/S", "LINK_GB/S"),
        help="use a GPU's stated figures in place of timings, and run nothing",
    )
    plan.add_argument(
        "--median-tokens", type=int, metavar="N", help="of a completion, with --device (default: maxNewTokens / 4)"
    )
    plan.set_defaults(command=_plan)

    schedule = commands.add_parser("schedule", help="search a fused pipeline schedule, and draw it")
    schedule.add_argument("problem", type=Path, metavar="PROBLEM.json")
    schedule.add_argument("--output", type=Path, required=True, metavar="FILE", help="the schedule, as JSON")
    schedule.add_argument("--seconds", type=float, default=10, metavar="N", help="at most (default: 10)")
    schedule.add_argument(
        "--max-memory", type=float, default="inf", metavar="M", help="of activations on a device (default: no cap)"
    )
    schedule.add_argument("--split-backward", action="store_true", help="run weight gradients as tasks of their own")
    schedule.add_argument("--seed", type=int, default=0, metavar="S", help="of the search (default: 0)")
    schedule.add_argument("--svg", type=Path, metavar="FILE", help="the drawing (default: beside the schedule)")
    schedule.set_defaults(command=_schedule, set=[])

    cluster = argparse.ArgumentParser(add_help=False)
    cluster.add_argument("--namespace", "-n", help="as in kubectl")
    cluster.add_argument("--context", help="as in kubectl")
    submit = commands.add_parser(
        "submit", parents=[manifest, cluster], help="train on Kubernetes, with the small files that the manifest names"
    )
    submit.add_argument(
        "--include", type=Path, action="append", default=[], metavar="FILE", help="another file that reward code opens"
    )
    submit.add_argument("--dry-run", action="store_true", help="print the objects, and reach no cluster")
    submit.set_defaults(command=_submit)
    fetch = commands.add_parser("fetch", parents=[cluster], help="copy a job's model, metrics and samples here")
    fetch.add_argument("name", metavar="NAME", help="the RLHFJob; with --claim, the folder on it")
    fetch.add_argument("--output", type=Path, metavar="DIR", help="where to put them (default: runs/NAME)")
    fetch.add_argument("--checkpoints", action="store_true", help="copy the checkpoint too, so that `run` can resume")
    fetch.add_argument("--claim", help="read this PersistentVolumeClaim, when the job has been deleted")
    fetch.add_argument("--image", help="an rlhfuse image for the pod that reads (default: the job's)")
    fetch.set_defaults(command=_fetch, set=[])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and not (arguments.set and all("=" in word and not word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.set = [*arguments.set, *rest]  # several overrides may follow one --set
    try:
        return exit_status(lambda: arguments.command(arguments))
    except BrokenPipeError:  # its reader, such as `head`, has seen enough
        sys.stdout = None
        return 141
