"""The two kinds of language model in a job. Both give one number for each completion token."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from rlhfuse.spec.training import Sampling
from rlhfuse_services.modeling.attention import soft_cap
from rlhfuse_services.modeling.distribution import picked_logprobs, shape_logits
from rlhfuse_services.modeling.stage import Stage

VALUE_HEAD = "score.weight"


class TokenModel(ABC):
    def __init__(self, stage: Stage) -> None:
        self.stage, self.module, self.device, self.config = stage, stage.module, stage.device, stage.config

    def chunks(self, rows: int) -> Iterator[slice]:
        """Even runs of rows for `token_outputs`, so that a whole pack's logits never exist at once."""
        most_rows = max(1, (1 << 27 if self.device.is_gpu else 1 << 24) // self.config.vocab_size)
        size = -(-rows // -(-rows // most_rows))
        return (slice(start, start + size) for start in range(0, rows, size))

    @abstractmethod
    def token_outputs(self, hidden: Tensor, next_ids: Tensor) -> Tensor:
        """A float32 for each row: what the model says of the token that follows."""


class Policy(TokenModel):
    """An actor or a reference. Its outputs are log-probabilities."""

    def __init__(self, stage: Stage, sampling: Sampling) -> None:
        super().__init__(stage)
        self.sampling = sampling
        self._softcap = getattr(self.config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor, sampled: Tensor | None = None) -> Tensor:
        logits = soft_cap(self.stage.logits(hidden).float(), self._softcap)
        return shape_logits(logits, self.sampling, sampled, sorts_all=self.device.is_gpu and sampled is None)

    def token_outputs(self, hidden: Tensor, next_ids: Tensor) -> Tensor:
        return picked_logprobs(self.logits(hidden, next_ids), next_ids)


class Critic(TokenModel):
    """Its outputs are the values of the states before each token."""

    def token_outputs(self, hidden: Tensor, next_ids: Tensor) -> Tensor:
        return hidden.float() @ self.module.get_parameter(VALUE_HEAD).squeeze(0)
