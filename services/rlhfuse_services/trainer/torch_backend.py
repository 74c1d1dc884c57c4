"""The embedded back end: transformers' own classes, whole, in pipeline stages, or sharded by FSDP2."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.pieces import Band, Weight
from rlhfuse_services.modeling.stage import Stage
from rlhfuse_services.modeling.transformers_stage import TransformersStage, decoder_layers, modules_in_order
from rlhfuse_services.trainer.backend import Updater
from rlhfuse_services.trainer.optimizers import Replicated
from rlhfuse_services.trainer.place import Place


def build_stage(skeleton: PreTrainedModel, layers: range, place: Place, spec: JobSpec) -> Stage:
    device = place.ranks.device
    stage = TransformersStage(skeleton, device, layers)
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device.place))
    if spec.workers.trainer.fully_sharded:
        stage.weights = list(_fully_sharded(skeleton, place))
        return stage
    for modules in modules_in_order(skeleton)[layers.start : layers.stop]:
        _allocate(nn.ModuleList(modules), place)
    head = skeleton.get_output_embeddings()
    tied = head.weight if head and head.weight is skeleton.get_input_embeddings().weight else None
    held = (weight for weight in stage.weights if not weight.parameter.is_meta)
    stage.weights = [place.weight(w.parameter, w.bands, is_tied=w.parameter is tied) for w in held]
    return stage


def build_updater(stage: Stage, place: Place, spec: JobSpec) -> Updater:
    return Replicated(stage.weights, place, spec.training)


def _allocate(module: nn.Module, place: Place) -> None:
    """In place, so that tied parameters stay one."""
    for parameter in module.parameters():
        if parameter.is_meta:
            torch.utils.swap_tensors(
                parameter, nn.Parameter(torch.empty_like(parameter, device=place.ranks.device.place))
            )


def _fully_sharded(model: PreTrainedModel, place: Place) -> Iterator[Weight]:
    """Embeddings and the head stay whole: ranks use the head unequally often, so they could not gather it together."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard  # slow to import

    # GPT-2 returns a view. That harms only a caller who changes it in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    ranks, layers = place.ranks, decoder_layers(model)
    mesh = DeviceMesh.from_group(place.data_group, ranks.device.place.type)
    whole = set(model.parameters()) - set(layers.parameters())
    for layer in layers:
        _allocate(layer, place)
        sharded: Any = fully_shard(layer, mesh=mesh)
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    _allocate(model, place)
    fully_shard(model.base_model, mesh=mesh, ignored_params=whole)
    for name, parameter in model.named_parameters():
        weight = Weight(parameter, [band := Band.whole(name, parameter.shape)])
        if weight.is_fully_sharded:
            first = ranks.rank * -(-len(parameter) // ranks.count)
            yield replace(weight, bands=[band._replace(rows=range(len(weight.local(parameter))), row=first)])
        else:
            yield replace(weight, is_copy=ranks.rank > 0)
