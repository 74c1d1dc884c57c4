"""The trainers' process group: how ranks find each other, and what they send and sum."""

import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from rlhfuse_services.modeling.device import Device

_MOST_PENDING_SENDS = 8  # each holds its tensor


def open_rendezvous(host: str) -> distributed.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Ranks:
    def __init__(self, device: Device, rank: int = 0, count: int = 1) -> None:
        self.device, self.rank, self.count = device, rank, count
        self._groups: dict[tuple[tuple[int, ...], ...], ProcessGroup] = {}
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def join(self, host: str, port: int, deadline_seconds: float) -> None:
        self._deadline, device = timedelta(seconds=deadline_seconds), self.device
        store = distributed.TCPStore(host, port, timeout=self._deadline)
        store.set(f"gpu/{self.rank}", str(torch.cuda.get_device_properties(device.place).uuid) if device.is_gpu else "")
        gpus = {store.get(f"gpu/{other}") for other in range(self.count)}
        has_nccl = len(gpus - {b""}) == self.count  # NCCL refuses two ranks on one GPU
        self._wire = device.place if has_nccl else torch.device("cpu")  # gloo sends from host memory only
        distributed.init_process_group(
            "nccl" if has_nccl else "gloo", store=store, rank=self.rank, world_size=self.count, timeout=self._deadline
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
