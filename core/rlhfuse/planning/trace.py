"""What each worker did in a step and when, kept in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.work import Activity, Span, Work

_MICROSECONDS = 1e6


@dataclass(frozen=True)
class Trace:
    workers: Sequence[str]
    hardware: Hardware
    spans: Sequence[Span]
    """They count from the step's start."""

    def idle_share(self, seconds: float) -> float:
        busy = sum(span.seconds for span in self.spans if span.activity.uses_device)
        return max(0.0, 1 - busy / (len(self.workers) * seconds))

    def to_json(self) -> str:
        known = ("memory", "element_bytes", "is_gpu", "overlaps_functions")
        device = {name: getattr(self.hardware, name) for name in known}
        return json.dumps({"traceEvents": list(self._events()), "otherData": device}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        document = json.loads(text)
        events = document["traceEvents"]
        workers = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}

        def span(event: dict[str, Any]) -> Span:
            times = (event[key] / _MICROSECONDS for key in ("ts", "dur"))
            return Span(workers[event["pid"]], Activity(event["name"]), next(times), next(times), Work(**event["args"]))

        spans = [span(event) for event in events if event["ph"] == "X"]
        return cls(list(workers.values()), Hardware.typical(**document["otherData"]), spans)

    def _events(self) -> Iterator[dict[str, Any]]:
        """A process for each worker. Slices of one thread may not overlap, so one that would gets another thread."""
        pids = {name: pid for pid, name in enumerate(self.workers, start=1)}
        yield from (_naming("process", name, pid) for name, pid in pids.items())
        tids: dict[tuple[int, str, int], int] = {}
        ends: dict[tuple[int, str, int], int] = {}
        for span in sorted(self.spans, key=lambda span: span.start):
            start, end = (max(0, round(time * _MICROSECONDS)) for time in (span.start, span.start + span.seconds))
            pid, kind = pids[span.worker], "device" if span.activity.uses_device else span.activity.value
            lane = next((pid, kind, number) for number in count() if ends.get((pid, kind, number), 0) <= start)
            if lane not in tids:
                tids[lane] = len(pids) + len(tids) + 1
                yield _naming("thread", kind, pid) | {"tid": tids[lane]}
            ends[lane] = end
            place = {"pid": pid, "tid": tids[lane], "ts": start, "dur": end - start}
            yield {"ph": "X", "name": span.activity.value, **place, "args": span.work._asdict()}


def _naming(what: str, name: str, pid: int) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "args": {"name": name}}
