"""Runs the schedule search on a folder of problems, and on generated ones of the same kind.

A problem's `reference` may give `paper_makespan` to compare with, and `paper_peak`, which becomes the memory cap.
"""

import argparse
import json
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlhfuse.schedule.formats import Model, ProblemFile, read_problem
from rlhfuse.scheduling.bound import bound_of
from rlhfuse.scheduling.graph import Graph
from rlhfuse.scheduling.problem import Problem
from rlhfuse.scheduling.search import search
from rlhfuse.scheduling.serial import serial


def generated(seed: int) -> ProblemFile:
    """Two models that train on the same batch, the second as deep as the first or a half or a quarter of that."""
    random = np.random.default_rng(seed)
    devices = int(random.choice([4, 6, 8, 12, 16]))
    pipelines = int(random.choice([count for count in (1, 2, 4) if devices % count == 0 and devices > count]))
    batch = pipelines * math.ceil(devices * random.choice([1, 1.5, 2, 3, 4]) / pipelines)

    def model(count: int, size: float) -> Model:
        forward, activation = round(size * count, 2), round(size * count * random.uniform(0.3, 0.5), 2)
        backward = round(forward * random.uniform(1.7, 2.4), 2)
        return Model(
            stages=devices // count,
            microbatches=batch // count,
            forward=forward,
            backward=backward,
            activation=activation,
        )

    size = random.uniform(2, 8)
    return ProblemFile(devices=devices, models=[model(1, size), model(pipelines, size * random.uniform(0.2, 1))])


def profiled(seed: int) -> Problem:
    """As in training: costs differ by micro-batch and by stage, and sending takes time."""
    random, problem = np.random.default_rng(seed), generated(seed).problem()
    pipelines = []
    for pipeline in problem.pipelines:
        microbatches, stages = pipeline.forward.shape
        scale = random.uniform(0.6, 1.4, (microbatches, 1)) * random.uniform(0.9, 1.1, stages)
        forward, half = pipeline.forward * scale, pipeline.backward * scale
        pipelines.append(replace(pipeline, forward=forward, backward=half, weights=half, send=forward / 20))
    return replace(problem, pipelines=pipelines)


def report(name: str, problem: Problem, paper: float, arguments: argparse.Namespace) -> float:
    """Returns the gap, in percent, to the bound for micro-batches that are taken in order."""
    problem = replace(problem, splits_backward=arguments.split_backward)
    began = time.perf_counter()
    found = search(problem, arguments.seconds, arguments.seed)
    seconds, bound = time.perf_counter() - began, bound_of(Graph.of(problem), in_order=True)
    gap = round(100 * (found.makespan / bound - 1), 6) + 0.0  # never a negative zero
    print(
        f"{name:24}{serial(problem).makespan:9.1f}{paper:9.1f}{found.makespan:9.1f}{bound:9.1f}{gap:8.2f}"
        f"{problem.max_memory:8.2f}{found.peak_memory:8.2f}{seconds:7.2f}",
        flush=True,
    )
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the search")
    parser.add_argument("--split-backward", action="store_true")
    parser.add_argument("--generated", type=int, default=30, metavar="N")
    parser.add_argument("--profiled", action="store_true", help="generate uneven costs and sending times")
    arguments = parser.parse_args()

    search(generated(0).problem(), seconds=60, sweeps=1)  # so that no row includes compiling
    print(f"{'problem':24}   serial    paper    found    bound  gap, %     cap    peak   time")
    for path in sorted(arguments.folder.glob("*.json")) if arguments.folder else ():
        reference = json.loads(path.read_bytes()).get("reference", {})
        problem = read_problem(path).problem(max_memory=reference.get("paper_peak", math.inf))
        report(path.stem, problem, reference.get("paper_makespan", math.nan), arguments)
    gaps = []
    for seed in range(arguments.generated):
        file = generated(seed)
        first, second = file.models
        name = f"{seed}: pp{first.stages}-{second.stages}_mb{first.microbatches}"
        gaps.append(report(name, profiled(seed) if arguments.profiled else file.problem(), math.nan, arguments))
    if gaps:
        within = sum(gap <= 2 for gap in gaps)
        print(f"generated: mean gap {np.mean(gaps):.2f}%, worst {max(gaps):.2f}%, {within} of {len(gaps)} within 2%")


if __name__ == "__main__":
    main()
