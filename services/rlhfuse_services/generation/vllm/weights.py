"""The actor's weights as vLLM holds them."""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch.multiprocessing.reductions import reduce_tensor
from transformers import PreTrainedModel

from rlhfuse.planning.batching import consecutive_runs
from rlhfuse_services.generation.vllm.process import VllmProcess, can_share_gpu_memory
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.weights.versioned import Version

BUCKET_ELEMENTS = 1 << 26


class VllmWeights(Version):
    def __init__(self, process: VllmProcess, skeleton: PreTrainedModel, device: Device) -> None:
        super().__init__("actor")
        self._process, self._device = process, device
        self._shapes = dict(sorted((name, parameter.shape) for name, parameter in skeleton.named_parameters()))
        self._shares_gpu_memory = device.is_gpu and can_share_gpu_memory()
        self.nbytes = torch.float32.itemsize * sum(shape.numel() for shape in self._shapes.values())

    def receive(self, pieces: Iterable[Piece], version: int) -> None:
        """vLLM slices whole tensors itself, so the pieces are joined, a bucket at a time."""
        self._device.release_spare_memory()
        self._process.call("begin_reload")
        try:
            self._load(self.checked(pieces, self._shapes, version))
        finally:
            self._process.call("finish_reload")
        self.publish(version)

    def _load(self, pieces: Iterable[Piece]) -> None:
        buckets = list(consecutive_runs(self._shapes, lambda name: self._shapes[name].numel(), BUCKET_ELEMENTS))
        numbers = {name: number for number, names in enumerate(buckets) for name in names}
        for number, own in groupby(pieces, lambda piece: numbers[piece.name]):
            self._load_bucket({name: self._shapes[name] for name in buckets[number]}, own)

    def _load_bucket(self, shapes: dict[str, torch.Size], pieces: Iterable[Piece]) -> None:
        sizes, place = (
            [shape.numel() for shape in shapes.values()],
            self._device.place if self._shares_gpu_memory else "cpu",
        )
        flat = torch.empty(sum(sizes), dtype=self._device.dtype, device=place)
        wholes = {name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)}
        for piece in pieces:
            piece.within(wholes[piece.name]).copy_(piece.values)
        self._device.synchronize()
        self._process.call("load_bucket", reduce_tensor(flat)[1] if self._shares_gpu_memory else flat, shapes)
