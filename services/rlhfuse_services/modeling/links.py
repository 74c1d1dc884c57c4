"""How the members of a process group find each other, and whether they can use NCCL."""

import socket
from datetime import timedelta

import torch
from torch import distributed

from rlhfuse_services.modeling.device import Device


def open_rendezvous(host: str) -> distributed.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def join_rendezvous(host: str, port: int, topic: str, deadline_seconds: float) -> distributed.Store:
    return distributed.PrefixStore(topic, distributed.TCPStore(host, port, timeout=timedelta(seconds=deadline_seconds)))


def gpu_identity(device: Device) -> str:
    return str(torch.cuda.get_device_properties(device.place).uuid) if device.is_gpu else ""


def wire_device(store: distributed.Store, rank: int, count: int, device: Device) -> torch.device:
    """Where messages lie: on the GPU for NCCL, which refuses two ranks on one, or else in host memory for gloo."""
    store.set(f"gpu/{rank}", gpu_identity(device))
    gpus = {store.get(f"gpu/{other}") for other in range(count)}
    return device.place if len(gpus - {b""}) == count else torch.device("cpu")
