"""The trainers' process group: what its ranks send and sum."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.links import wire_device

_MOST_PENDING_SENDS = 8  # each holds its tensor


class Ranks:
    def __init__(self, device: Device, rank: int = 0, count: int = 1) -> None:
        self.device, self.rank, self.count = device, rank, count
        self._groups: dict[tuple[tuple[int, ...], ...], ProcessGroup] = {}
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def join(self, store: distributed.Store, deadline_seconds: float) -> None:
        self._deadline, self._wire = (
            timedelta(seconds=deadline_seconds),
            wire_device(store, self.rank, self.count, self.device),
        )
        backend = "nccl" if self._wire.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.count, timeout=self._deadline
        )

    def own_group(self, groups: Iterable[Iterable[int]]) -> ProcessGroup:
        """Every rank makes this call, with the same groups."""
        members = tuple(sorted(tuple(sorted(group)) for group in groups))
        if members not in self._groups:
            self._groups[members], _ = distributed.new_subgroups_by_enumeration(members, timeout=self._deadline)
        return self._groups[members]

    def meet(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def total(self, value: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(value)
        return value

    def send(self, tensor: Tensor, peer: int) -> None:
        tensor = tensor.to(self._wire, torch.float32).contiguous()
        self._sends.append((distributed.isend(tensor, peer), tensor))
        self.finish_sends(leave=_MOST_PENDING_SENDS)

    def finish_sends(self, leave: int = 0) -> None:
        while len(self._sends) > leave:
            self._sends.popleft()[0].wait()

    def receive(self, shape: Sequence[int], peer: int) -> Callable[[], Tensor]:
        """Begins it, and returns the call that waits for it."""
        tensor = torch.empty(shape, device=self._wire)
        pending: Any = distributed.irecv(tensor, peer)

        def arrived() -> Tensor:
            pending.wait()
            self.device.synchronize()  # NCCL's wait only holds back the stream
            return tensor.to(self.device.place)

        return arrived


def sum_over(tensors: Iterable[tuple[Tensor, ProcessGroup]]) -> None:
    for pending in [distributed.all_reduce(tensor, group=group, async_op=True) for tensor, group in tensors]:
        pending.wait()
