"""The problem file that `rlhfuse schedule` reads, and the schedule file that it writes."""

import json
import math
import reprlib
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rlhfuse.errors import UserError, suggest
from rlhfuse.scheduling.problem import Pipeline, Problem, Schedule, Table
from rlhfuse.spec.section import Contradiction

MAX_FILE_BYTES = 1024 * 1024
MAX_DEVICES = 1024
MAX_PASSES = 32_768
"""Forward passes, summed over the devices."""
_MOST_PROBLEMS_SHOWN = 20

_Count = Annotated[int, Field(ge=1, le=MAX_DEVICES)]
_Amount = Annotated[float, Field(ge=0, le=1e15)]
_ByStage = Annotated[
    Annotated[_Amount, Tag("one")] | Annotated[list[_Amount], Field(max_length=MAX_DEVICES), Tag("each")],
    Discriminator(lambda value: "each" if isinstance(value, list) else "one"),
]


class Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    stages: _Count
    microbatches: Annotated[int, Field(ge=0, le=MAX_PASSES)]
    forward: _ByStage
    backward: _ByStage
    activation: _ByStage
    send: _Amount = 0
    tensor: _Count = 1

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for field in ("forward", "backward", "activation"):
            if isinstance(values := getattr(self, field), list) and len(values) != self.stages:
                raise Contradiction(field, f"has {len(values)} numbers for {self.stages} stages")
        return self

    @property
    def span(self) -> int:
        """The devices of one pipeline."""
        return self.stages * self.tensor

    def table(self, values: float | list[float]) -> Table:
        return np.full((self.microbatches, self.stages), values, dtype=np.float64)


class ProblemFile(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")

    devices: _Count
    models: Annotated[list[Model], Field(min_length=1, max_length=2)]

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        for index, model in enumerate(self.models):
            if self.devices % model.span:
                reason = f"{self.devices} devices do not divide into pipelines of {model.span} (stages x tensor)"
                raise Contradiction(f"models[{index}].stages", reason)
        narrow, wide = (pick(model.tensor for model in self.models) for pick in (min, max))
        if wide % narrow:
            raise Contradiction("models[1].tensor", f"one model's should divide the other's (got {narrow} and {wide})")
        counts = [model.microbatches for model in self.models]
        if (passes := self.devices * sum(counts)) > MAX_PASSES:
            reason = f"devices x all models' microbatches may be at most {MAX_PASSES:,} (got {passes:,})"
            raise Contradiction(f"models[{counts.index(max(counts))}].microbatches", reason)
        return self

    def fusion_factors(self) -> list[int]:
        """How many pipelines of each model make one fused group."""
        return [math.lcm(*(model.span for model in self.models)) // model.span for model in self.models]

    def problem(self, *, splits_backward: bool = False, max_memory: float = math.inf) -> Problem:
        pipelines = []
        for index, model in enumerate(self.models):
            half = model.table(model.backward) / 2
            tables = model.table(model.forward), half, half, model.table(model.activation), model.table(model.send)
            for first in range(0, self.devices, model.span):
                stages = [
                    range(start, start + model.tensor) for start in range(first, first + model.span, model.tensor)
                ]
                pipelines.append(Pipeline(index, stages[::-1] if index else stages, *tables))
        return Problem(self.devices, pipelines, splits_backward, max_memory)


def read_problem(path: Path) -> ProblemFile:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the problem {path}: {error.strerror}") from None
    if len(source) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than a problem may be ({MAX_FILE_BYTES // 1024} KiB)")
    try:
        return ProblemFile.model_validate(json.loads(source))
    except ValidationError as error:
        reasons = map(_describe, error.errors()[:_MOST_PROBLEMS_SHOWN])
        raise UserError("\n  ".join([f"{path} is not a valid problem", *reasons])) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None


def _describe(problem: ErrorDetails) -> str:
    location = problem["loc"][:3] + problem["loc"][4:]  # without the tag of `_ByStage`
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.100}" for part in location)
    if isinstance(error := problem.get("ctx", {}).get("error"), Contradiction):
        return f"{path}.{error.field}: {error}"[1:]
    match problem["type"]:
        case "extra_forbidden":
            reason = f"unknown field; {suggest(str(location[-1]), Model.model_fields)}"
        case "missing":
            reason = "is required"
        case "model_type":
            reason = "should be a mapping of fields"
        case _:
            reason = f"{problem['msg'].removeprefix('Input ')} (got {reprlib.repr(problem['input'])})"
    return f"{path[1:] or 'the file'}: {reason}"


def schedule_text(problem: Problem, schedule: Schedule) -> str:
    """JSON, with a line for each device."""
    queues: list[list[dict[str, Any]]] = [[] for _ in range(problem.devices)]
    for task in schedule.tasks:
        pipeline = problem.pipelines[task.pipeline]
        for device in pipeline.devices[task.stage]:
            queues[device].append({"model": pipeline.model, "microbatch": task.microbatch, "op": task.op})
    return '{"devices": [\n' + ",\n".join(map(json.dumps, queues)) + "\n]}\n"
