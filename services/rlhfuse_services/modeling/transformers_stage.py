"""A transformers model, or a stage of it. The model's own `forward` runs, and the layers of other stages do nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhfuse_services.modeling.activations import would_not_fit
from rlhfuse_services.modeling.attention import Attention
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.kernels import fit_kernels
from rlhfuse_services.modeling.linear import LinearKernel
from rlhfuse_services.modeling.pieces import Band, Weight
from rlhfuse_services.modeling.recompute import checkpointed


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    return next(child for child in model.base_model.children() if isinstance(child, nn.ModuleList))


def modules_in_order(model: PreTrainedModel) -> list[list[nn.Module]]:
    """For each layer, the modules that go with it: embeddings with the first, the norm and the head with the last."""
    base, layers = model.base_model, decoder_layers(model)
    others = [child for child in [*base.children(), *model.children()] if list(child.parameters(recurse=False))]
    order = [[layer] for layer in layers]
    order[0][:0] = [module for module in others if isinstance(module, nn.Embedding)]
    order[-1] += [module for module in others if not isinstance(module, nn.Embedding)]
    return order


class TransformersStage:
    def __init__(self, model: PreTrainedModel, device: Device, layers: range | None = None) -> None:
        self.module: nn.Module = model
        self.config: Any = model.config
        self._model, self.device, self.layers = model, device, layers or range(self.config.num_hidden_layers)
        self.kernels: Sequence[LinearKernel] = fit_kernels(model, device)
        self.weights: Sequence[Weight] = [
            Weight(p, [Band.whole(name, p.shape)]) for name, p in model.named_parameters()
        ]
        self._received: Tensor | None = None
        self._is_checkpointing = False
        for layer in decoder_layers(model):
            # Within the module's hooks, so that FSDP2 gathers a layer equally often whichever ranks checkpoint.
            vars(layer)["forward"] = partial(self._run_layer, layer.forward)
        for number, modules in enumerate(modules_in_order(model)):
            for module in modules if number not in self.layers else ():
                vars(module)["forward"] = self._hand_over if number < self.layers.start else _pass_through

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, received: Tensor | None = None
    ) -> Tensor:
        self._received = None if received is None else received[None]
        self._is_checkpointing = torch.is_grad_enabled() and would_not_fit(self, len(token_ids))
        with self.device.autocast():
            outputs = self._model.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, rlhfuse_attention=attention
            )
        self._received = None
        hidden: Tensor = outputs.last_hidden_state.squeeze(0)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with self.device.autocast():
            logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def _run_layer(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        return checkpointed(forward, *inputs, **options) if self._is_checkpointing else forward(*inputs, **options)

    def _hand_over(self, *_: Any, **__: Any) -> Tensor | None:
        return self._received


def _pass_through(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden
