"""Weights from several holders to several receivers at once, on gloo."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from rlhfuse.planning.weight_routes import Route
from rlhfuse.spec.training import Sampling
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.loading import load_policy
from rlhfuse_services.weights import broadcast
from rlhfuse_services.weights.versioned import Versioned

CPU = Device(torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_receiver_gets_every_slice_in_bounded_buckets(actor_path, tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(broadcast, "BUCKET_ELEMENTS", 2000)
    source = Versioned("actor", load_policy(tiny.save(tmp_path, seed=1), "", CPU, Sampling()))
    copies = {worker: Versioned("actor", load_policy(actor_path, "", CPU, Sampling())) for worker in (5, 8, 9)}
    halves = {4: [], 5: []}  # by columns, as tensor parallelism cuts some matrices
    for piece in source.pieces(0):
        for own, values, column in zip(
            halves.values(), piece.values.chunk(2, 1), (0, piece.values.shape[1] // 2), strict=False
        ):
            own.append(piece._replace(column=column, values=values))
    route, store, buffers = Route([4, 5], list(copies)), torch.distributed.HashStore(), []

    def noting(pieces):
        for piece in pieces:
            buffers.append(piece.values.untyped_storage().nbytes())
            yield piece

    def take_part(worker):
        own = halves.get(worker, [])
        pieces = noting(broadcast.Broadcast(store, route, worker, own, CPU, 30).exchange(own, dtype))
        return copies[worker].receive(pieces, 1) if worker in copies else list(pieces)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(take_part, route.members))
    expected = {name: tensor.to(dtype).float() for name, tensor in source.model.module.state_dict().items()}
    for copy in copies.values():
        torch.testing.assert_close(copy.at(1).module.state_dict(), expected, atol=0, rtol=0)
    assert max(buffers) <= 2000 * dtype.itemsize
