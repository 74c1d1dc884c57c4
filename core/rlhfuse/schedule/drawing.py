"""Draws schedules as SVG: a row for each device, and time to the right."""

from collections.abc import Iterator, Mapping

from rlhfuse.scheduling.problem import Op, Problem, Schedule

_LEFT, _MARGIN, _ROW, _HEADING = 44, 12, 18, 30
_WIDTHS = 900, 6000
_TASK_WIDTH = 14
_COLOURS = (
    {Op.FORWARD: "#9ecae9", Op.BACKWARD: "#4e96d1", Op.WEIGHTS: "#c7bfe8"},
    {Op.FORWARD: "#fdd09e", Op.BACKWARD: "#f28e3b", Op.WEIGHTS: "#e8e08a"},
)


def drawing(problem: Problem, schedules: Mapping[str, Schedule]) -> str:
    """One above the other, on the same scale."""
    longest = max(schedule.makespan for schedule in schedules.values()) or 1.0
    per_device = max(len(schedule.tasks) for schedule in schedules.values()) / problem.devices
    width = min(max(round(1.5 * _TASK_WIDTH * per_device), _WIDTHS[0]), _WIDTHS[1])
    panel = _HEADING + problem.devices * _ROW
    whole_width, height = _LEFT + width + _MARGIN, _HEADING + len(schedules) * panel + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{whole_width}" height="{height}" '
        f'viewBox="0 0 {whole_width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{whole_width}" height="{height}" fill="white"/>',
        *_legend(problem),
    ]
    for index, (name, schedule) in enumerate(schedules.items()):
        parts += [
            f'<g transform="translate({_LEFT} {2 * _HEADING + index * panel})">',
            f'<text y="-7">{name}: makespan {schedule.makespan:g}, peak memory {schedule.peak_memory:g}</text>',
            *_panel(problem, schedule, width, longest),
            "</g>",
        ]
    return "\n".join([*parts, "</svg>\n"])


def _legend(problem: Problem) -> Iterator[str]:
    ops = [op for op in Op if op != Op.WEIGHTS or problem.splits_backward]
    models = sorted({pipeline.model for pipeline in problem.pipelines})
    for index, (model, op) in enumerate((model, op) for model in models for op in ops):
        left = _LEFT + 100 * index
        yield f'<rect x="{left}" y="{_MARGIN}" width="12" height="12" fill="{_COLOURS[model][op]}"/>'
        yield f'<text x="{left + 16}" y="{_MARGIN + 10}">model {model} {op}</text>'


def _panel(problem: Problem, schedule: Schedule, width: int, longest: float) -> Iterator[str]:
    yield f'<rect width="{schedule.makespan / longest * width:.1f}" height="{problem.devices * _ROW}" fill="#eee"/>'
    for device in range(problem.devices):
        yield f'<text x="-6" y="{device * _ROW + 13}" text-anchor="end">{device}</text>'
    yield '<g font-size="9" text-anchor="middle">'
    for task, start, end in zip(schedule.tasks, schedule.starts, schedule.ends, strict=True):
        pipeline = problem.pipelines[task.pipeline]
        devices = pipeline.devices[task.stage]
        left, length = start / longest * width, (end - start) / longest * width
        top, height = devices.start * _ROW, len(devices) * _ROW
        yield (
            f'<rect x="{left:.1f}" y="{top}" width="{max(length - 0.5, length / 2):.1f}" height="{height - 1}" '
            f'fill="{_COLOURS[pipeline.model][task.op]}"/>'
        )
        if length >= 6 * len(str(task.microbatch)):
            yield f'<text x="{left + length / 2:.1f}" y="{top + height // 2 + 3}">{task.microbatch}</text>'
    yield "</g>"
