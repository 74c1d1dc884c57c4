"""A generation worker in the simulator. It jumps from one finished sample to the next."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.work import Activity, Part, Work, one_pass


class SimulatedEngine:
    def __init__(self, costs: Costs, groups: Sequence[Part], slots: int) -> None:
        """`groups` have the lengths at which their samples will end."""
        self._costs, self._groups, self._slots = costs, groups, slots
        self._waiting: deque[tuple[Part, bool]] = deque()
        self._running: dict[tuple[int, int], int] = {}
        self._clock = self.busy_seconds = 0.0
        self._steps_to_go = 0
        self.next_finish: float | None = None

    def submit(self, parts: Sequence[Part], now: float, *, are_cached: bool) -> None:
        """`parts` have the tokens that their samples have so far."""
        self._catch_up(now)
        self._waiting.extend((part, are_cached and any(part.lengths.values())) for part in parts)
        self._go_on()

    def finish(self) -> list[tuple[int, int, int]]:
        """Decodes until `next_finish`, and returns the group, member and length of each sample that ends."""
        self._decode(self._steps_to_go)
        ended = [(*key, done) for key, done in self._running.items() if done == self._length(*key)]
        for group, member, _ in ended:
            del self._running[group, member]
        self._go_on()
        return ended

    def lift(self, now: float) -> list[Part]:
        self._catch_up(now)
        lengths: dict[int, dict[int, int]] = {part.group: dict(part.lengths) for part, _ in self._waiting}
        for (group, member), done in self._running.items():
            lengths.setdefault(group, {})[member] = done
        self._waiting, self._running, self.next_finish = deque(), {}, None
        return [replace(self._groups[group], lengths=so_far) for group, so_far in lengths.items()]

    def _length(self, group: int, member: int) -> int:
        return self._groups[group].lengths[member]

    def _go_on(self) -> None:
        uncached = []
        while self._waiting and (
            not self._running or len(self._running) + len(self._waiting[0][0].lengths) <= self._slots
        ):
            part, is_cached = self._waiting.popleft()
            self._running |= {(part.group, member): done for member, done in part.lengths.items()}
            uncached += [] if is_cached else [part]
        if uncached:
            self._spend(self._costs.seconds(Activity.PREFILL, one_pass(uncached)))
        self._steps_to_go = min((self._length(*key) - done for key, done in self._running.items()), default=0)
        self.next_finish = self._clock + self._seconds(self._steps_to_go) if self._running else None

    def _catch_up(self, now: float) -> None:
        if self.next_finish is not None and now > self._clock:
            steps = int(self._steps_to_go * (now - self._clock) / (self.next_finish - self._clock))
            self._decode(min(steps, self._steps_to_go - 1))
        elif self.next_finish is None:
            self._clock = max(self._clock, now)

    def _decode(self, steps: int) -> None:
        self._spend(self._seconds(steps))
        self._running = {key: done + steps for key, done in self._running.items()}

    def _seconds(self, steps: int) -> float:
        context = sum(self._groups[group].prompt + done + steps / 2 for (group, _), done in self._running.items())
        return self._costs.seconds(Activity.DECODE, Work(steps, steps * len(self._running), steps * context))

    def _spend(self, seconds: float) -> None:
        self._clock += seconds
        self.busy_seconds += seconds
