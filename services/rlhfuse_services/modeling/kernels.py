"""Fits faster and leaner kernels into a transformers model. Its classes, parameters and state dict stay as they are."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.linear import LinearKernel
from rlhfuse_services.modeling.recompute import recomputed

_GATED_MLPS = {f"{family}MLP" for family in ("Gemma", "Gemma2", "Gemma3", "Llama", "Mistral", "Qwen2", "Qwen3")}
_RMS_NORMS = {name.replace("MLP", "RMSNorm") for name in _GATED_MLPS}


def fit_kernels(model: nn.Module, device: Device) -> list[LinearKernel]:
    kernels = []
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            kernels.append(LinearKernel(module, device))
            vars(module)["forward"] = kernels[-1]
        elif isinstance(module, NewGELUActivation):  # the same function, in one pass instead of eight
            vars(module)["forward"] = partial(recomputed, partial(functional.gelu, approximate="tanh"))
        elif type(module).__name__ in _RMS_NORMS:
            vars(module)["forward"] = partial(recomputed, module.forward)
        elif type(module).__name__ in _GATED_MLPS:
            vars(module)["forward"] = partial(_gated_mlp, module)
    return kernels


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    gated = recomputed(lambda gate, up: mlp.act_fn(gate) * up, mlp.gate_proj(inputs), mlp.up_proj(inputs))
    outputs: Tensor = mlp.down_proj(gated)
    return outputs
