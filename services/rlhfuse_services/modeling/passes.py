"""The forward and backward passes of micro-batches on one stage, and what is kept between them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhfuse.planning.micro_batches import MicroBatch, Prefixes, cut
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.out_of_memory import SMALLER_PASSES, if_out_of_memory
from rlhfuse_services.modeling.packed_attention import Prefix, Segment
from rlhfuse_services.modeling.packing import Tokens, run_pack
from rlhfuse_services.modeling.stage import is_last
from rlhfuse_services.samples import Group, PerToken, Sample, samples_of, select

_IDLE_PACK = [Tokens(np.zeros(1, np.int32), Segment(1))]


class _Pass(NamedTuple):
    received: Tensor | None
    output: Tensor | None
    caches: Sequence[tuple[Tensor, Tensor]] = ()
    """Keys and values as computed, each with the leaf that later passes read in its place."""


class Passes:
    def __init__(self, model: TokenModel, groups: Iterable[Group], batches: Sequence[MicroBatch]) -> None:
        self._model, self._batches, self._is_last = model, batches, is_last(model.stage)
        self._groups = {group.index: group for group in groups}
        self._shared: dict[int, Prefix] = {}
        self._of_samples: dict[int, _Pass] = {}
        self._of_prefixes: dict[tuple[int, ...], _Pass] = {}

    def samples(self, index: int) -> list[Sample]:
        return list(samples_of(select(self._groups, self._batches[index].parts)))

    def next_ids(self, index: int) -> Tensor:
        return self._model.device.tensor(np.concatenate([sample.completion_ids for sample in self.samples(index)]))

    def forward(self, index: int, received: Tensor | None = None) -> Tensor:
        """The rows for the next stage. The last stage gives those of the completion tokens, sample after sample."""
        batch = self._batches[index]
        for_prefixes, for_samples = _leaves(received, sum(batch.opens.values()))
        prefix_output = self._open(batch.opens, for_prefixes)
        inline = {group: Prefix(length) for group, length in batch.inline.items()}
        prefixes, groups = inline or self._shared, select(self._groups, batch.parts)
        pack = self._prefix_tokens(inline) + [
            Tokens.of_sample(g, s, prefixes[g.index]) for g in groups for s in g.samples
        ]
        output = run_pack(self._model, pack or _IDLE_PACK, for_samples)
        if self._is_last:
            output = output[len(output) - batch.completion_tokens :]
        if torch.is_grad_enabled():
            self._of_samples[index] = _Pass(for_samples, output)
        for group in batch.closes:
            del self._shared[group]
        return output.detach() if prefix_output is None else torch.cat([prefix_output.detach(), output.detach()])

    def backward(self, index: int, gradient: Tensor) -> Tensor | None:
        """Takes the gradient of this stage's rows, and gives that of the rows that it received."""
        closes = self._batches[index].closes
        waiting = (part.group for other in self._of_samples if other != index for part in self._batches[other].parts)
        if closes and not closes.keys().isdisjoint(waiting):
            raise ValueError("micro-batches that share a prompt must go backward in their order")
        prefix_rows = 0 if self._is_last else sum(closes.values())
        done = [_go_back(self._of_samples.pop(index), gradient[prefix_rows:])]
        if any(closes.values()):
            done.insert(0, _go_back(self._of_prefixes.pop(tuple(closes)), gradient[:prefix_rows]))
        return torch.cat(gradients) if (gradients := [each for each in done if each is not None]) else None

    def _open(self, lengths: Prefixes, received: Tensor | None) -> Tensor | None:
        computed, output = {group: Prefix(length) for group, length in lengths.items()}, None
        if any(lengths.values()):
            output = run_pack(self._model, self._prefix_tokens(computed), received)
        output, caches = None if self._is_last else output, list[tuple[Tensor, Tensor]]()
        for group, prefix in computed.items():
            leaves = [layer.detach().requires_grad_(layer.requires_grad) for layer in prefix.layers]
            self._shared[group] = Prefix(prefix.length, leaves)
            caches += zip(prefix.layers, leaves, strict=True)
        if caches and torch.is_grad_enabled():
            self._of_prefixes[tuple(lengths)] = _Pass(received, output, caches)
        return output

    def _prefix_tokens(self, prefixes: Mapping[int, Prefix]) -> list[Tokens]:
        return [Tokens.of_prefix(self._groups[group], prefix) for group, prefix in prefixes.items()]


def _leaves(received: Tensor | None, rows: int) -> tuple[Tensor | None, Tensor | None]:
    if received is None:
        return None, None
    return received[:rows].detach().requires_grad_(), received[rows:].detach().requires_grad_()


def _go_back(done: _Pass, gradient: Tensor) -> Tensor | None:
    pairs = [(computed, leaf.grad) for computed, leaf in done.caches]
    if done.output is not None:
        pairs.append((done.output, gradient))
    outputs, gradients = zip(*pairs, strict=True)
    torch.autograd.backward(outputs, gradients)
    return None if done.received is None else done.received.grad


@torch.no_grad()
@if_out_of_memory("while scoring", SMALLER_PASSES)
def evaluate(model: TokenModel, groups: Sequence[Group], budget: int) -> dict[Sample, PerToken]:
    batches = cut([group.part for group in groups], budget)
    passes, results = Passes(model, groups, batches), dict[Sample, PerToken]()
    for index in range(len(batches)):
        hidden, samples, next_ids = passes.forward(index), passes.samples(index), passes.next_ids(index)
        chunks = [model.token_outputs(hidden[rows], next_ids[rows]) for rows in model.chunks(len(hidden))]
        outputs = torch.cat(chunks).cpu().split([sample.length for sample in samples])
        results.update(zip(samples, (output.numpy() for output in outputs), strict=True))
    return results
