"""Faster kernels for a transformers model, fitted in place. Its classes, parameters and state dict stay as they are.

On x86, float32 matrix products go through oneDNN. torch's default, MKL, does poorly on the few rows of a decode step,
and reaches half of oneDNN's rate on AMD's AVX-512 cores at any size.
"""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from rlhfuse_services.modeling.device import Device

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_TYPICAL_DECODE_ROWS = 32


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        rows, gradient_rows = inputs.flatten(0, -2), output_gradient.flatten(0, -2)
        # Computed in the layout that the weight is stored in, so that adding it to `.grad` is a straight pass.
        if weight.is_contiguous():
            weight_gradient = _transposed_product(gradient_rows, rows, weight)
        else:
            weight_gradient = _transposed_product(rows, gradient_rows, weight.T).T
        bias_gradient = gradient_rows.sum(0) if ctx.needs_input_grad[2] else None
        return onednn_linear(output_gradient, weight.T), weight_gradient, bias_gradient


def _transposed_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left.T @ right`."""
    product: Tensor = torch.ops.aten.mkldnn_linear_backward_weights(left.to_mkldnn(), right.to_mkldnn(), like, False)[0]
    return product


class LinearKernel:
    """Stands in for the `forward` of one linear layer."""

    def __init__(self, layer: nn.Linear | Conv1D, device: Device) -> None:
        self._layer, self._dtype = layer, device.dtype
        self._uses_onednn = HAS_ONEDNN and not device.is_gpu and device.dtype is torch.float32
        self._prepared: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self._uses_onednn:
            outputs: Tensor = _OneDnnLinear.apply(inputs, self._weight(), self._layer.bias)  # type: ignore[no-untyped-call]
            return outputs
        weight, bias = self._prepared or (self._weight(), self._layer.bias)
        return onednn_linear(inputs, weight, bias) if self._uses_onednn else functional.linear(inputs, weight, bias)

    def prepare(self) -> None:
        """Keeps a copy of the weight in the form that decodes fastest. Release it before the weight changes."""
        weight = self._weight().detach()
        if self._uses_onednn:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_DECODE_ROWS)
        self._prepared = (weight if self._uses_onednn else weight.to(self._dtype), self._layer.bias)

    def release(self) -> None:
        self._prepared = None

    def _weight(self) -> Tensor:
        return self._layer.weight.T if isinstance(self._layer, Conv1D) else self._layer.weight


def fit_kernels(model: nn.Module, device: Device) -> list[LinearKernel]:
    kernels = []
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            kernels.append(LinearKernel(module, device))
            vars(module)["forward"] = kernels[-1]
        elif isinstance(module, NewGELUActivation):  # the same function, in one pass instead of eight
            vars(module)["forward"] = partial(functional.gelu, approximate="tanh")
    return kernels
