"""Shows a run's progress: a live bar on a terminal, and a plain line per step anywhere else."""

import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from statistics import fmean

from rich import progress
from rich.console import Console

from rlhfuse.cluster.report import Standing
from rlhfuse.redaction import printable
from rlhfuse_services.coordinator.metrics import MetricsLine

_RECENT_STEPS = 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Training goes on when whatever was reading the log has gone."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _standing_after(line: MetricsLine) -> Standing:
    reward, kl = (
        value if value is None or math.isfinite(value) else None for value in (line["reward_mean"], line["kl"])
    )
    return Standing(step=line["step"], reward=reward, kl=kl, has_begun=True)


class Progress:
    def __init__(self, steps: int) -> None:
        self.standing = Standing()
        self._steps = steps
        self._recent_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("first step", total=steps)

    def begin(self, last_line: MetricsLine | None) -> None:
        self.standing = _standing_after(last_line) if last_line else Standing(has_begun=True)

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        self._bar.update(self._task, completed=self.standing.step)
        with self._bar if self._console.is_interactive else contextlib.nullcontext():
            yield

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def show(self, line: MetricsLine) -> None:
        self.standing = _standing_after(line)
        self._recent_seconds.append(line["step_seconds"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - line["step"])))
        reward, kl = ("-" if line[name] is None else f"{line[name]:.4g}" for name in ("reward_mean", "kl"))
        rate = line["completion_tokens"] / line["step_seconds"]
        text = f"step {line['step']}/{self._steps}  reward {reward}  KL {kl}  {rate:,.0f} tokens/s  {left} left"
        if self._console.is_interactive:
            self._bar.update(self._task, completed=line["step"], description=text)
        else:
            self.say(text)
