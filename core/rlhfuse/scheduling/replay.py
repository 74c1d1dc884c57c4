"""Times an order of tasks on the real devices."""

from collections.abc import Iterator, Sequence

from rlhfuse.scheduling.problem import Op, Problem, Schedule, Task

_F, _B, _W = Op.FORWARD, Op.BACKWARD, Op.WEIGHTS


def tasks_of(problem: Problem) -> Iterator[Task]:
    """One micro-batch at a time, so each task comes after the one that it needs."""
    for index, pipeline in enumerate(problem.pipelines):
        stages = range(len(pipeline.devices))
        for microbatch in range(len(pipeline.forward)):
            yield from (Task(index, microbatch, stage, _F) for stage in stages)
            yield from (Task(index, microbatch, stage, _B) for stage in reversed(stages))
            if problem.splits_backward:
                yield from (Task(index, microbatch, stage, _W) for stage in stages)


def need_of(problem: Problem, task: Task) -> tuple[Task | None, float]:
    """The task whose result this one takes, and how long that travels."""
    index, microbatch, stage, op = task
    pipeline = problem.pipelines[index]
    if op == _W:
        return Task(index, microbatch, stage, _B), 0.0
    if op == _F:
        if stage == 0:
            return None, 0.0
        return Task(index, microbatch, stage - 1, _F), pipeline.send.item(microbatch, stage - 1)
    if stage == len(pipeline.devices) - 1:
        return Task(index, microbatch, stage, _F), 0.0
    return Task(index, microbatch, stage + 1, _B), pipeline.send.item(microbatch, stage)


def demands_of(problem: Problem, task: Task) -> tuple[float, float]:
    """How long the task takes, and the memory that it takes or, if negative, frees."""
    index, microbatch, stage, op = task
    pipeline, cell = problem.pipelines[index], (microbatch, stage)
    if op == _F:
        return pipeline.forward.item(cell), pipeline.activation.item(cell)
    if op == _W:
        return pipeline.weights.item(cell), -pipeline.activation.item(cell)
    if problem.splits_backward:
        return pipeline.backward.item(cell), 0.0
    return pipeline.backward.item(cell) + pipeline.weights.item(cell), -pipeline.activation.item(cell)


def replay(problem: Problem, tasks: Sequence[Task], *, barriers: bool = False) -> Schedule:
    """Each task starts as soon as it can. With `barriers`, all devices meet wherever the model changes."""
    left = set(tasks_of(problem))
    ended: dict[Task | None, float] = {None: 0.0}
    clocks, memory = [0.0] * problem.devices, [0.0] * problem.devices
    starts, ends, peak, model = [], [], 0.0, None
    for task in tasks:
        if task not in left:
            raise ValueError(f"{task} is {'repeated' if task in ended else 'not part of the problem'}")
        left.remove(task)
        need, delay = need_of(problem, task)
        if need not in ended:
            raise ValueError(f"{task} comes before {need}, which it needs")
        pipeline = problem.pipelines[task.pipeline]
        if barriers and pipeline.model != model:
            clocks, model = [max(clocks)] * problem.devices, pipeline.model
        devices = pipeline.devices[task.stage]
        cost, growth = demands_of(problem, task)
        start = max(ended[need] + delay, *clocks[devices.start : devices.stop])
        ended[task] = end = start + cost
        for device in devices:
            clocks[device] = end
            memory[device] += growth
            peak = max(peak, memory[device])
        starts.append(start)
        ends.append(end)
    if left:
        raise ValueError(f"{min(left)} is missing")
    return Schedule(list(tasks), starts, ends, peak)
