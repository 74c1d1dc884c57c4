"""A stage of a GPTModel, fitted with the attention and the matrix products that the torch back end uses.

Megatron's local layers can neither pack sequences, share a prompt, nor put off a weight gradient.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import LayerNormImpl, TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlhfuse_services.modeling.attention import Attention, LayerRule
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.linear import LinearKernel, linear
from rlhfuse_services.modeling.pieces import Weight
from rlhfuse_services.modeling.transformers_stage import decoder_layers
from rlhfuse_services.trainer.megatron.mapping import map_weights
from rlhfuse_services.trainer.place import Place

logging.getLogger("megatron.core.models.gpt.gpt_model").setLevel(logging.ERROR)  # a notice for Megatron's own users


def process_groups(place: Place) -> ProcessGroupCollection:
    """To Megatron a stage is a model of its own, as the executor joins the stages."""
    alone = dict.fromkeys(("cp", "pp", "ep", "expt_dp"), place.alone)
    return ProcessGroupCollection(tp=place.tensor_group, dp=place.data_group, embd=None, pos_embd=None, **alone)


class _Layout(NamedTuple):
    """Of a pass's tokens. It reaches each layer's attention in the place of a mask."""

    attention: Attention
    cos: Tensor
    sin: Tensor


class _CoreAttention(nn.Module):
    def __init__(self, rule: LayerRule, **_: Any) -> None:
        super().__init__()
        self._rule = rule

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, layout: _Layout, **_: Any) -> Tensor:
        queries, keys = apply_rotary_pos_emb(queries.squeeze(1), keys.squeeze(1), layout.cos, layout.sin)
        keys_values = torch.stack([keys.to(values.dtype), values.squeeze(1)], dim=1)
        return layout.attention.attend(queries.to(values.dtype), keys_values, self._rule).flatten(1).unsqueeze(1)


class GptStage:
    def __init__(self, skeleton: PreTrainedModel, layers: range, place: Place) -> None:
        self.config: Any = skeleton.config
        self.device, self.layers, self._place = place.ranks.device, layers, place
        self._padding_id: Any = skeleton.get_input_embeddings().padding_idx
        self._rotary: Any = skeleton.base_model.get_submodule("rotary_emb").to(self.device.place)
        self._gpt = _build(skeleton, layers, place).to(self.device.place).eval()
        for module in self._gpt.modules():
            if isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
                vars(module)["_forward_impl"] = partial(_product, device=self.device)
        self.module: nn.Module = self._gpt
        self.weights: Sequence[Weight] = list(map_weights(self._gpt, skeleton, layers, place))
        self.kernels: Sequence[LinearKernel] = ()

    def hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, received: Tensor | None = None
    ) -> Tensor:
        gpt = self._gpt
        inputs = self._embedded(token_ids, positions) if received is None else received.unsqueeze(1)
        cos, sin = (table.squeeze(0) for table in self._rotary(inputs, positions[None]))
        gpt.set_input_tensor(inputs)
        with self.device.autocast():
            hidden: Tensor = gpt.decoder(inputs, attention_mask=_Layout(attention, cos, sin))
        gpt.set_input_tensor(None)
        return hidden.squeeze(1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Gathered, as top-k and top-p need whole rows. Each rank takes the gradient of its own columns."""
        own, place = self._gpt.output_layer(hidden)[0], self._place
        columns = [torch.empty_like(own) for _ in range(place.grid.tensor)]
        torch.distributed.all_gather(columns, own.detach(), place.tensor_group)
        columns[place.position.slot] = own
        return torch.cat(columns, dim=1)[:, : self.config.vocab_size]

    def _embedded(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """As in transformers, looking up the padding token gives its row no gradient."""
        rows: Tensor = self._gpt.embedding(token_ids[None], positions[None])
        if self._padding_id is None:
            return rows
        return torch.where(token_ids.eq(self._padding_id).view(-1, 1, 1), rows.detach(), rows)


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, device: Device, **options: Any) -> Tensor:
    if options["allreduce_dgrad"]:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=options["tp_group"])
    return linear(input, weight, bias, device)


def _build(skeleton: PreTrainedModel, layers: range, place: Place) -> Any:
    config, tensor = skeleton.config, place.grid.tensor
    attentions: list[Any] = [layer.self_attn for layer in decoder_layers(skeleton)]
    has_head_norms = hasattr(attentions[0], "q_norm")
    settings = TransformerConfig(
        num_layers=len(layers),
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=attentions[0].head_dim,
        ffn_hidden_size=config.intermediate_size,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=has_head_norms,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        add_qkv_bias=attentions[0].q_proj.bias is not None,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor,
        use_cpu_initialization=True,
        perform_initialization=False,
        cuda_graph_modules=[],
        calculate_per_token_loss=True,  # replicas' gradients are summed, not averaged
    )
    norm = LayerNormImpl if HAVE_TE and place.ranks.device.is_gpu else WrappedTorchNorm

    def layer_spec(number: int) -> Any:
        window = getattr(
            attentions[number], "sliding_window", config.sliding_window if config.model_type == "mistral" else None
        )
        spec = get_gpt_layer_local_spec(normalization="RMSNorm")
        parts, inner = spec.submodules, spec.submodules.self_attention.submodules
        inner.core_attention = partial(_CoreAttention, LayerRule(number, attentions[number].scaling, window, None))
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
        if has_head_norms:
            inner.q_layernorm = inner.k_layernorm = norm
        return spec

    gpt = GPTModel(
        settings,
        TransformerBlockSubmodules([layer_spec(number) for number in layers], norm),
        vocab_size=-(-config.vocab_size // tensor) * tensor,
        max_sequence_length=config.max_position_embeddings,
        pre_process=place.is_first,
        post_process=place.is_last,
        position_embedding_type="none",
        pg_collection=process_groups(place),
    )
    if place.is_last and not skeleton.get_output_embeddings():
        del gpt.output_layer
        gpt.score = nn.Linear(config.hidden_size, 1, bias=False)
    elif place.is_first and place.is_last and config.tie_word_embeddings:
        gpt.output_layer.weight = gpt.embedding.word_embeddings.weight
    return gpt
