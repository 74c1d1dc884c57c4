"""CUDA graphs: a function's kernels are recorded once, and then launched together with no Python in between."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor


@contextmanager
def _no_collection() -> Iterator[None]:
    """The destructor of an abandoned CUDA object may make a call that a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphs:
    def __init__(self, place: torch.device) -> None:
        self._stream = torch.cuda.Stream(place)
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None

    def run(self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`function(*inputs)`, valid until the next run. The function must bear being called twice.

        The key stands for every shape and Python value in it. Other tensors are read at the addresses that they had.
        """
        if key not in self._recordings:
            self._recordings[key] = self._record(function, [tensor.clone() for tensor in inputs])
        recording = self._recordings[key]
        torch._foreach_copy_(list(recording.inputs), list(inputs))
        recording.graph.replay()
        return recording.output

    def drop(self) -> None:
        """Due before any tensor that a recording reads is freed or replaced."""
        self._recordings.clear()

    def _record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Recording:
        if not self._recordings:  # a pool cannot be used again once its last graph is gone
            self._pool = torch.cuda.graph_pool_handle()
        # Libraries load kernels and allocate a stream's workspace at their first call, which must not be recorded.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(*inputs)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a gRPC thread that copies a cache to the host meanwhile would fail the capture.
        with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = function(*inputs)
        return _Recording(graph, inputs, output)
