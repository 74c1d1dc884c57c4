"""Where each of a GPTModel's parameters lies in the transformers model."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from rlhfuse_services.modeling.models import VALUE_HEAD
from rlhfuse_services.modeling.pieces import Band, Weight
from rlhfuse_services.trainer.place import Place

_EMBEDDING = "model.embed_tokens.weight"
_UNSLICED = {"decoder.final_layernorm.weight": "model.norm.weight", VALUE_HEAD: VALUE_HEAD}
_NORMS = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
_HEAD_NORMS = {"self_attention.q_layernorm": "self_attn.q_norm", "self_attention.k_layernorm": "self_attn.k_norm"}
_BY_COLUMNS = {"self_attention.linear_proj": "self_attn.o_proj", "mlp.linear_fc2": "mlp.down_proj"}
_BY_ROWS = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
}


def map_weights(gpt: Any, skeleton: PreTrainedModel, layers: range, place: Place) -> Iterator[Weight]:
    shapes = {name: tuple(parameter.shape) for name, parameter in skeleton.named_parameters()}
    slot, tensor = place.position.slot, place.grid.tensor
    is_tied = bool(skeleton.get_output_embeddings()) and "lm_head.weight" not in shapes

    def whole(name: str) -> list[Band]:
        return [Band.whole(name, shapes[name])]

    def interleaved(names: Sequence[str], turns: int) -> Iterator[Band]:
        """The tensors' rows take turns, as the queries, key and value of one key-value head after another do."""
        at = 0
        for turn in range(slot * turns, (slot + 1) * turns):
            for name in names:
                rows = shapes[name][0] // (tensor * turns)
                yield Band(name, shapes[name], range(at, at + rows), row=turn * rows)
                at += rows

    def of_vocabulary(parameter: nn.Parameter, name: str) -> Weight:
        first = slot * len(parameter)
        real = range(min(len(parameter), shapes[name][0] - first))
        parameter.data[real.stop :] = 0  # padding, to a multiple of the ranks
        return place.weight(parameter, [Band(name, shapes[name], real, first)], is_sliced=True, is_tied=is_tied)

    def of_layer(parameter: nn.Parameter, number: int, part: str, kind: str) -> Weight:
        def named(theirs: str) -> str:
            return f"model.layers.{number}.{theirs}.{kind}"

        if part in _BY_ROWS:
            turns = skeleton.config.num_key_value_heads // tensor if "qkv" in part else 1
            return place.weight(parameter, list(interleaved([*map(named, _BY_ROWS[part])], turns)), is_sliced=True)
        if part in _BY_COLUMNS:
            (band,) = whole(named(_BY_COLUMNS[part]))
            return place.weight(parameter, [band._replace(column=slot * parameter.shape[1])], is_sliced=True)
        return place.weight(parameter, whole(named((_NORMS | _HEAD_NORMS)[part])), serves_own_heads=part in _HEAD_NORMS)

    for name, parameter in gpt.named_parameters():
        match name.split("."):
            case "decoder", "layers", index, *part, kind:
                yield of_layer(parameter, layers[int(index)], ".".join(part), kind)
            case "embedding" | "output_layer" as end, *_:
                yield of_vocabulary(parameter, _EMBEDDING if is_tied or end == "embedding" else "lm_head.weight")
            case _:
                yield place.weight(parameter, whole(_UNSLICED[name]))
