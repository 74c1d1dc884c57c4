"""The `rlhfuse` command. Commands import what they need when they run, so that `--help` answers at once."""

import argparse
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
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and not (arguments.set and all("=" in word and not word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.set = [*arguments.set, *rest]  # several overrides may follow one --set
    return exit_status(lambda: arguments.command(arguments))
