"""Data-parallel trainers. They meet once per update, to sum their gradients."""

import socket
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed

from rlhfuse.planning.work import Activity, Work
from rlhfuse_services.modeling.device import Device


class Replicas:
    def __init__(self, device: Device, listen_host: str, deadline_seconds: float) -> None:
        self._device, self._listen_host = device, listen_host
        self._deadline = timedelta(seconds=deadline_seconds)
        self._store: distributed.TCPStore | None = None

    def open_rendezvous(self) -> int:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in self._listen_host else socket.AF_INET
        listener = socket.create_server((self._listen_host, 0), family=family)
        port: int = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            self._listen_host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, host: str, port: int, rank: int, replicas: int) -> None:
        store = distributed.TCPStore(host, port, timeout=self._deadline)
        gpu = str(torch.cuda.get_device_properties(self._device.place).uuid) if self._device.is_gpu else ""
        store.set(f"gpu/{rank}", gpu)
        gpus = {store.get(f"gpu/{other}") for other in range(replicas)}
        backend = "nccl" if len(gpus - {b""}) == replicas else "gloo"  # NCCL refuses two ranks on one GPU
        distributed.init_process_group(backend, store=store, rank=rank, world_size=replicas, timeout=self._deadline)

    def sum(self, tensors: Sequence[Tensor]) -> None:
        if distributed.is_initialized():
            distributed.barrier()  # the wait for the others is no work
            with self._device.timeline.recording(Activity.REDUCE, Work(1, sum(tensor.nbytes for tensor in tensors))):
                for pending in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    pending.wait()
