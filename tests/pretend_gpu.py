"""The CPU in a GPU's place, with stand-ins for the CUDA calls that are as strict as the real ones."""

import contextlib
import weakref
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhfuse_services.modeling.device import Device

_READS = {"__bool__", "__contains__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "numpy", "tolist"}


def install(monkeypatch):
    """Every `Device` then takes the paths of a GPU."""
    monkeypatch.setattr(Device, "is_gpu", True)
    monkeypatch.setattr(Device, "free_bytes", lambda _: 64 << 30)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: True)
    calls = {"set_device": lambda _: None, "current_stream": lambda *_: _Stream(), "Stream": lambda _: _Stream()}
    calls |= {"stream": lambda _: contextlib.nullcontext(), "is_current_stream_capturing": lambda: _Graph.is_capturing}
    calls |= {"CUDAGraph": _Graph, "graph": _capture, "graph_pool_handle": _Pool}
    calls |= {"get_device_properties": lambda _: SimpleNamespace(uuid="pretend")}
    for name, stand_in in calls.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


class HostWaits(TorchFunctionMode):
    """Lists the calls for which the host would wait for a GPU."""

    def __init__(self, also=()):
        super().__init__()
        self.calls, self._names = [], _READS.union(also)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else ()
        if name in self._names or any(isinstance(index, Tensor) and index.dtype is torch.bool for index in indices):
            self.calls.append(name)
        return function(*args, **kwargs or {})


class _Stream:
    def wait_stream(self, _):
        pass

    def synchronize(self):
        pass


class _Pool:
    def __init__(self):
        self.graphs, self.was_used = weakref.WeakSet(), False


class _Graph:
    """Replays operators on the very tensors that they were recorded with. No Python of the function runs again."""

    is_capturing = False

    def replay(self):
        for graph in self.pool.graphs:  # they share their memory
            graph.spoil_output()
        for operator, args, kwargs, results in self.operations:
            for old, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def spoil_output(self):
        self.operations[-1][-1].fill_(torch.nan)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operations.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.operations[-1][-1]


@contextlib.contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    assert pool.graphs or not pool.was_used, "the pool ended with its last graph"
    _Graph.is_capturing = True
    try:
        with HostWaits(also=["tensor", "as_tensor"]) as waits, _Recorder() as recorder:
            yield
    finally:
        _Graph.is_capturing = False
    assert not waits.calls, "not permitted while a stream is capturing"
    graph.operations, graph.pool, pool.was_used = recorder.operations, pool, True
    pool.graphs.add(graph)
    graph.spoil_output()  # a capture runs nothing


def _sequences(
    q, k, v, q_bounds, k_bounds, most_q, most_k, is_causal, scale, window_size_left=-1, window_size_right=-1
):
    """For each: its rows, its [head, row, width] tensors, and its scores under FlashAttention's mask."""
    assert {q.dtype, k.dtype, v.dtype} == {torch.bfloat16}
    assert {q_bounds.dtype, k_bounds.dtype} == {torch.int32}
    assert all(tensor.stride(2) == 1 and tensor.shape[2] % 8 == 0 for tensor in (q, k, v))
    assert (q_bounds[-1], k_bounds[-1]) == (len(q), len(k))
    assert most_q >= q_bounds.diff().max()
    assert most_k >= k_bounds.diff().max()
    k, v = (half.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for half in (k, v))
    right = 0 if is_causal else window_size_right
    for rows, columns in zip(pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        queries, keys, values = (part.transpose(0, 1).double() for part in (q[rows], k[columns], v[columns]))
        count, width = queries.shape[1], keys.shape[1]
        behind = torch.arange(count)[:, None] + width - count - torch.arange(width)
        hidden = (behind > window_size_left) & (window_size_left >= 0) | (-behind > right) & (right >= 0)
        yield rows, (queries, keys, values), (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf)


def _flash_forward(q, k, v, q_bounds, k_bounds, most_q, most_k, dropout, is_causal, debug, **options):
    parts = list(_sequences(q, k, v, q_bounds, k_bounds, most_q, most_k, is_causal, **options))
    outputs = torch.cat([scores.softmax(2) @ values for _, (_, _, values), scores in parts], dim=1)
    log_totals = torch.cat([scores.logsumexp(2) for *_, scores in parts], dim=1).float()
    return outputs.transpose(0, 1).to(q.dtype).contiguous(), log_totals, *(torch.empty(0) for _ in range(3))


def _flash_backward(
    gradient, q, k, v, out, log_totals, q_bounds, k_bounds, most_q, most_k, dropout, is_causal, *_, **options
):
    parts = []
    for rows, (queries, keys, values), scores in _sequences(
        q, k, v, q_bounds, k_bounds, most_q, most_k, is_causal, **options
    ):
        shares = (scores - log_totals[:, rows, None]).exp()
        above, outputs = (tensor[rows].transpose(0, 1).double() for tensor in (gradient, out))
        of_scores = shares * (above @ values.mT - (above * outputs).sum(2, keepdim=True)) * options["scale"]
        parts.append((of_scores @ keys, of_scores.mT @ queries, shares.mT @ above))
    whole = (torch.cat(each, dim=1).transpose(0, 1) for each in zip(*parts, strict=True))
    return tuple(
        every_head.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for every_head, like in zip(whole, (q, k, v), strict=True)
    )


# Behind the real operators, so that each version of torch checks the calls against its own signatures.
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("_flash_attention_forward", _flash_forward, "CPU")
_KERNELS.impl("_flash_attention_backward", _flash_backward, "CPU")


class LateCopies(TorchDispatchMode):
    """Streams for `torch.cpu`. A copy on a new one is made only when it is waited for; until then its target is NaN."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.pending, self._done, self._own = [], 0, torch.cpu.current_stream()
        monkeypatch.setattr(torch.cpu.Stream, "record_event", lambda _: self._done + len(self.pending))
        monkeypatch.setattr(torch.cpu.Stream, "wait_event", lambda _, event: self._run_until(event))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and torch.cpu.current_stream() is not self._own:
            self.pending.append(args[:2])
            return args[0].fill_(torch.nan)
        return operator(*args, **kwargs or {})

    def _run_until(self, event):
        while self._done < event:
            Tensor.copy_(*self.pending.pop(0))
            self._done += 1
