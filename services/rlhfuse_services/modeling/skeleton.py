"""A model without its weights, and the reading of only those that a rank holds."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedModel,
    utils,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.attention import IMPLEMENTATION
from rlhfuse_services.modeling.loading import blaming, new_value_head, refuse_lacking
from rlhfuse_services.modeling.models import VALUE_HEAD
from rlhfuse_services.modeling.pieces import Piece, Weight

_WEIGHT_FILES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


def build_skeleton(spec: JobSpec, role: str) -> PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, which no file holds, are real."""
    path = spec.trained[role].path
    kind: Any = AutoModelForCausalLM if role == "actor" else AutoModelForSequenceClassification
    with blaming(spec.path_field(role), path), register_module_parameter_registration_hook(_on_meta):
        config = AutoConfig.from_pretrained(
            path, trust_remote_code=False, **{"num_labels": 1} if role == "critic" else {}
        )
        skeleton: PreTrainedModel = kind.from_config(config, dtype=torch.float32, attn_implementation=IMPLEMENTATION)
        skeleton.eval()
        try:
            skeleton.generation_config = GenerationConfig.from_pretrained(path)
        except OSError:  # as `from_pretrained` does
            skeleton.generation_config = GenerationConfig.from_pretrained(
                path, utils.CONFIG_NAME, _from_model_config=True
            )
    return skeleton


def tied_as_stored(skeleton: PreTrainedModel, spec: JobSpec) -> PreTrainedModel:
    """As in transformers, a head that the files hold with values of its own is not tied, whatever the config says."""
    head: Any = skeleton.get_output_embeddings()
    path = spec.models.actor.path
    embeddings: Any = skeleton.get_input_embeddings()
    if head and head.weight is embeddings.weight:
        names = [name for name, each in skeleton.named_parameters(remove_duplicate=False) if each is head.weight]
        ends = tuple(name.removeprefix(f"{skeleton.base_model_prefix}.") for name in names)
        with blaming(spec.path_field("actor"), path):
            found = [t for file in _files(path) for name, t in load_state_dict(file).items() if name.endswith(ends)]
        if len(found) > 1 and not torch.equal(*found):
            head.weight, skeleton.config.tie_word_embeddings = nn.Parameter(torch.empty_like(head.weight)), False
    return skeleton


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))


def stored_tensors(skeleton: PreTrainedModel, spec: JobSpec, role: str) -> Iterator[tuple[str, Tensor]]:
    """Each parameter once. Files are mapped one at a time, so only the pages that are used are read."""
    path, field, prefix = spec.trained[role].path, spec.path_field(role), f"{skeleton.base_model_prefix}."
    unread = {parameter: name for name, parameter in skeleton.named_parameters()}
    by_name = {name.removeprefix(prefix): each for name, each in skeleton.named_parameters(remove_duplicate=False)}
    with blaming(field, path):
        for file in _files(path):
            for name, tensor in load_state_dict(file).items():
                if (parameter := by_name.get(name.removeprefix(prefix))) in unread and tensor.shape == parameter.shape:
                    yield unread.pop(parameter), tensor
    if VALUE_HEAD in unread.values():
        yield unread.pop(by_name[VALUE_HEAD]), new_value_head(skeleton.config.hidden_size, spec.training.seed)
    refuse_lacking(unread.values(), path, field)


def read_weights(weights: Sequence[Weight], skeleton: PreTrainedModel, spec: JobSpec, role: str) -> None:
    wanted = defaultdict[str, list[Piece]](list)
    for piece in (piece for weight in weights for piece in weight.pieces()):
        wanted[piece.name].append(piece)
    for name, tensor in stored_tensors(skeleton, spec, role):
        for piece in wanted[name]:
            piece.values.copy_(piece.within(tensor.contiguous()))


def _files(path: str) -> Iterator[str]:
    for name in _WEIGHT_FILES:
        with contextlib.suppress(OSError):
            if found := cached_file(path, name):
                break
    else:
        raise OSError(f"it has none of {', '.join(_WEIGHT_FILES)}")
    if not name.endswith(".json"):
        return iter([found])
    shards = sorted(set(json.loads(Path(found).read_bytes())["weight_map"].values()))
    return (str(cached_file(path, shard)) for shard in shards)
