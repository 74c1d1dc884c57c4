"""Matrix products for a model's linear layers.

On x86, float32 products go through oneDNN. torch's default, MKL, does poorly on the few rows of a decode step, and
reaches half of oneDNN's rate on AMD's AVX-512 cores at any size.
"""

import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.recompute import recipe_of
from rlhfuse_services.modeling.weight_gradients import gradient_of

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_TYPICAL_DECODE_ROWS = 32
_TILE_ELEMENTS = 1 << 21


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _tiles(weight: Tensor) -> list[slice]:
    """oneDNN copies a weight for each product. Copies of a whole vocabulary matrix would set the peak of memory."""
    rows = max(1, _TILE_ELEMENTS // weight.shape[1]) if weight.is_contiguous() else len(weight)
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


def _tiled_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    parts = [onednn_linear(inputs, weight[t].float(), None if bias is None else bias[t]) for t in _tiles(weight)]
    return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]


def _transposed_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left.T @ right`."""
    product: Tensor = torch.ops.aten.mkldnn_linear_backward_weights(left.to_mkldnn(), right.to_mkldnn(), like, False)[0]
    return product


def _uses_onednn(device: Device) -> bool:
    return HAS_ONEDNN and not device.is_gpu and device.dtype is torch.float32


class _Linear(torch.autograd.Function):
    """Adds to the weight's gradient itself, so that no whole second copy exists, and the product can be put off."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, parameter: Tensor, bias: Tensor | None, is_transposed: bool, device: Device
    ) -> Tensor:
        ctx.recipe, ctx.is_transposed, ctx.device = recipe_of(inputs), is_transposed, device
        weight, inputs = parameter.T if is_transposed else parameter, inputs.to(device.dtype)
        ctx.parameter = parameter  # not saved: a checkpointed layer would hand back an alias, with its own `grad`
        ctx.save_for_backward(None if ctx.recipe else inputs)
        if _uses_onednn(device):
            return _tiled_linear(inputs, weight, bias)
        return functional.linear(inputs, weight.to(device.dtype), None if bias is None else bias.to(device.dtype))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, Tensor | None, None, None]:
        (inputs,), parameter, device, is_transposed = ctx.saved_tensors, ctx.parameter, ctx.device, ctx.is_transposed
        recipe, ctx.recipe = ctx.recipe, None
        read_inputs = cache(lambda: (recipe() if recipe else inputs).flatten(0, -2).to(device.dtype))
        weight, gradient_rows = parameter.T if is_transposed else parameter, output_gradient.flatten(0, -2)
        has_onednn = _uses_onednn(device)

        def add_weight_gradient(tile: slice, gradient: Tensor) -> None:
            total = gradient_of(parameter)[:, tile] if is_transposed else gradient_of(parameter)[tile]
            left, right = (read_inputs(), gradient) if is_transposed else (gradient, read_inputs())
            total.add_(_transposed_product(left, right, total) if has_onednn else left.T @ right)

        input_gradient = None
        for tile in _tiles(weight) if has_onednn else [slice(None)]:
            gradient = gradient_rows[:, tile].contiguous()
            part = onednn_linear(gradient, weight[tile].T) if has_onednn else gradient @ weight.to(device.dtype)
            input_gradient = part if input_gradient is None else input_gradient.add_(part)
            device.weight_gradients.take(partial(add_weight_gradient, tile, gradient))
        assert input_gradient is not None
        bias_gradient = gradient_rows.sum(0) if ctx.needs_input_grad[2] else None
        return input_gradient.unflatten(0, output_gradient.shape[:-1]), None, bias_gradient, None, None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, device: Device, is_transposed: bool = False) -> Tensor:
    apply: Callable[..., Tensor] = _Linear.apply
    return apply(inputs, weight, bias, is_transposed, device)


class LinearKernel:
    """Stands in for the `forward` of one linear layer."""

    def __init__(self, layer: nn.Linear | Conv1D, device: Device) -> None:
        self._layer, self._device, self._is_transposed = layer, device, isinstance(layer, Conv1D)
        self._prepared: Callable[[Tensor], Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._prepared and not torch.is_grad_enabled():
            return self._prepared(inputs)
        return linear(inputs, self._layer.weight, self._layer.bias, self._device, self._is_transposed)

    def prepare(self) -> None:
        """Keeps a copy of the weight in the form that decodes fastest. Release it before the weight changes."""
        weight, bias = self._weight().detach(), self._layer.bias
        if _uses_onednn(self._device):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_DECODE_ROWS)
            self._prepared = partial(onednn_linear, weight=packed, bias=bias)
        else:
            self._prepared = partial(functional.linear, weight=weight.to(self._device.dtype), bias=bias)

    def release(self) -> None:
        self._prepared = None

    def _weight(self) -> Tensor:
        return self._layer.weight.T if self._is_transposed else self._layer.weight
