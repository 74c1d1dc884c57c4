"""The baseline: model after model, each in 1F1B order."""

from rlhfuse.scheduling.problem import Op, Problem, Schedule, Task
from rlhfuse.scheduling.replay import replay, tasks_of

ONE_F_ONE_B = 2


def serial(problem: Problem) -> Schedule:
    return replay(problem, serial_order(problem), barriers=True)


def serial_order(problem: Problem, period: int = ONE_F_ONE_B, *, defers_weights: bool = False) -> list[Task]:
    """The order that results if every pass takes one tick, and a micro-batch enters every `period` ticks.

    A longer period keeps fewer in flight; at twice the number of stages, only one. With `defers_weights`, stage s
    runs each W s micro-batches late, which is the zero-bubble schedule ZB-H1.
    """

    def place(task: Task) -> tuple[int, int, int, bool]:
        pipeline = problem.pipelines[task.pipeline]
        tick = task.stage if task.op == Op.FORWARD else 2 * len(pipeline.devices) - 1 - task.stage
        is_weights = task.op == Op.WEIGHTS
        turn = task.microbatch + (task.stage if is_weights and defers_weights else 0)
        return pipeline.model, task.pipeline, period * turn + tick, is_weights

    return sorted(tasks_of(problem), key=place)
