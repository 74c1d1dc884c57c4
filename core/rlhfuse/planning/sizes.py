"""How large a job's models are, from their configs alone. These are estimates: biases and norms count nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from rlhfuse.spec.job import JobSpec

Config = Mapping[str, Any]
_LOGITS_DISCOUNT = 0.7  # prompts get none, and a layer does more than multiply
_PLAIN_MLP = ("gpt2", "bert", "roberta", "xlm-roberta", "distilbert", "electra", "deberta-v2", "gpt_neox")


@dataclass(frozen=True)
class ModelSize:
    layers: int
    hidden: int
    mlp: int
    """The width of all of a layer's MLP matrices together."""
    query_width: int
    cache_width: int
    vocabulary: int
    is_tied: bool = True
    cache_heads: int = 1

    @classmethod
    def of(cls, config: Config) -> Self:
        """A reward model may be of any family. What its config does not say is taken from BERT."""
        config = config.get("text_config") or config

        def first(default: int, *names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int) and config[name]), default)

        hidden = first(768, "hidden_size", "n_embd", "dim", "d_model")
        heads = first(12, "num_attention_heads", "n_head", "n_heads")
        width = first(hidden // heads, "head_dim")
        matrices = 2 if config.get("model_type") in _PLAIN_MLP else 3
        return cls(
            layers=first(12, "num_hidden_layers", "n_layer", "n_layers"),
            hidden=hidden,
            mlp=matrices * first(4 * hidden, "intermediate_size", "n_inner", "hidden_dim"),
            query_width=heads * width,
            cache_width=first(heads, "num_key_value_heads") * width,
            vocabulary=first(30_000, "vocab_size"),
            is_tied=config.get("tie_word_embeddings", True),
            cache_heads=first(heads, "num_key_value_heads"),
        )

    @property
    def body(self) -> int:
        """The parameters that every token is multiplied by, the vocabulary's aside."""
        return self.layers * self.hidden * (2 * self.query_width + 2 * self.cache_width + self.mlp)

    @property
    def embeddings(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def cache_elements_per_token(self) -> int:
        return 2 * self.layers * self.cache_width


@dataclass(frozen=True)
class Network:
    """A model as a job uses it: a language model, or a backbone under a small head."""

    size: ModelSize
    has_logits: bool

    @property
    def multiplied(self) -> int:
        return self.size.body + self.has_logits * self.size.embeddings

    @property
    def parameters(self) -> int:
        return self.size.body + self.size.embeddings * (1 + (self.has_logits and not self.size.is_tied))

    def stage_layers(self, stages: int) -> list[range]:
        """Runs of layers that take about equally long, counting the last stage's logits."""
        layers = self.size.layers
        logits = _LOGITS_DISCOUNT * self.has_logits * self.size.embeddings / self.size.body * layers
        last = layers if stages == 1 else min(max(1, round((layers + logits) / stages - logits)), layers - stages + 1)
        # Where they cannot be even, the first stage gets fewer: it holds the most micro-batches at once.
        starts = [stage * (layers - last) // max(1, stages - 1) for stage in range(stages)]
        return [range(start, stop) for start, stop in pairwise([*starts, layers])]

    def stage_parameters(self, stages: int) -> list[float]:
        if stages == 1:
            return [self.parameters]
        held = [self.size.body * len(run) / self.size.layers for run in self.stage_layers(stages)]
        return [held[0] + self.size.embeddings, *held[1:-1], held[-1] + self.has_logits * self.size.embeddings]


@dataclass(frozen=True)
class JobSizes:
    actor: Network
    critic: list[Network]
    frozen: list[Network]
    configs: Mapping[str, Config] = field(default_factory=dict)
    """By path."""

    @classmethod
    def of(cls, spec: JobSpec, configs: Mapping[str, Config]) -> Self:
        def networks(*models: Any, has_logits: bool = False) -> list[Network]:
            return [Network(ModelSize.of(configs[model.path]), has_logits) for model in models if model]

        (actor,) = networks(spec.models.actor, has_logits=True)
        frozen = networks(spec.reference, has_logits=True) + networks(*spec.reward_models.values())
        return cls(actor, networks(spec.critic), frozen, configs)

    @property
    def trained(self) -> dict[str, Network]:
        return dict(zip(("actor", "critic"), [self.actor, *self.critic], strict=False))

    @property
    def scoring(self) -> list[Network]:
        return [*self.frozen, *self.critic]
