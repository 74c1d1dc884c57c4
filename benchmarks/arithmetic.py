"""The matrix arithmetic that a job cannot avoid, and the rate at which this machine can do it."""

import timeit
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModel

from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import ModelReward
from rlhfuse_services.modeling.linear import HAS_ONEDNN, onednn_linear

_SIZE = 1024


def matrix_rate() -> float:
    """Float32 operations a second, for the quickest kernel at hand."""
    inputs, weight = torch.randn(2, _SIZE, _SIZE)
    products = [partial(torch.mm, inputs, weight)]
    if HAS_ONEDNN:
        products.append(partial(onednn_linear, inputs, torch.ops.mkldnn._reorder_linear_weight(weight, _SIZE)))
    return 2 * _SIZE**3 * 20 / min(min(timeit.repeat(product, number=20, repeat=10)) for product in products)


@dataclass(frozen=True)
class Work:
    """Operations per token. A prompt counts once for its group; attention and everything elementwise count nothing."""

    per_prompt_token: int
    per_completion_token: int
    training_share: float
    """Of the language models' operations."""

    @classmethod
    def of(cls, spec: JobSpec) -> Self:
        config = AutoConfig.from_pretrained(spec.models.actor.path)
        body, head = _body_weights(config), config.vocab_size * config.hidden_size
        passes = 1 + bool(spec.reference) + 3  # sampling, the reference, and a forward and backward pass
        scorers = [AutoConfig.from_pretrained(r.path) for r in spec.rewards if isinstance(r, ModelReward)]
        return cls(2 * passes * body, 2 * passes * (body + head) + 2 * sum(map(_body_weights, scorers)), 3 / passes)


def _body_weights(config: Any) -> int:
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    layers = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    return sum(tensor.numel() for layer in layers for tensor in layer.parameters(recurse=False) if tensor.dim() == 2)
