"""A model's weights to many workers at once, in buckets, over a process group of their own."""

import json
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from rlhfuse.planning.batching import consecutive_runs
from rlhfuse.planning.weight_routes import Route
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.links import wire_device
from rlhfuse_services.modeling.pieces import Piece

BUCKET_ELEMENTS = 1 << 26


class _Entry(NamedTuple):
    name: str
    holder: int
    number: int
    """Among its holder's pieces."""
    row: int
    column: int
    shape: Sequence[int]


class Broadcast:
    def __init__(
        self, store: distributed.Store, route: Route, worker: int, own: Sequence[Piece], device: Device, seconds: float
    ) -> None:
        """Every member of the route makes one. The holders say once which pieces they have."""
        self._rank, count, timeout = route.members.index(worker), len(route.members), timedelta(seconds=seconds)
        self._wire = wire_device(store, self._rank, count, device)
        if worker in route.holders:
            listed = [(p.name, self._rank, number, p.row, p.column, p.values.shape) for number, p in enumerate(own)]
            store.set(f"pieces/{self._rank}", json.dumps(listed))
        lists = (json.loads(store.get(f"pieces/{rank}")) for rank in range(len(route.holders)))
        entries = sorted(_Entry(*entry) for listed in lists for entry in listed)
        self._buckets = list(consecutive_runs(entries, lambda entry: math.prod(entry.shape), BUCKET_ELEMENTS))
        self._group: Any
        if self._wire.type == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = distributed.ProcessGroupNCCL(store, self._rank, count, options)
        else:
            self._group = distributed.ProcessGroupGloo(store, self._rank, count, timeout)

    def exchange(self, own: Sequence[Piece], dtype: torch.dtype) -> Iterator[Piece]:
        """All the model's pieces, by name. Every member must take them to the end."""
        for bucket in self._buckets:
            arrived = {}
            for holder in sorted({entry.holder for entry in bucket}):
                entries = [entry for entry in bucket if entry.holder == holder]
                sizes = [math.prod(entry.shape) for entry in entries]
                flat = torch.empty(sum(sizes), dtype=dtype, device=self._wire)
                for entry, part in zip(entries, flat.split(sizes), strict=True):
                    arrived[holder, entry.number] = values = part.view(*entry.shape)
                    if holder == self._rank:
                        values.copy_(own[entry.number].values)
                self._group.broadcast(flat, holder).wait()
            yield from (Piece(e.name, (), e.row, e.column, arrived[e.holder, e.number]) for e in bucket)
