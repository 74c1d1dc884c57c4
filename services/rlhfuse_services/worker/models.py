"""The whole language models of a worker. Each is loaded once, when a service first needs it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
import transformers

from rlhfuse.data.rows import Prompt
from rlhfuse.errors import UserError
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling import loading
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.models import Critic, Policy, TokenModel
from rlhfuse_services.modeling.text import encode_prompt
from rlhfuse_services.weights.versioned import Versioned


class WholeModels:
    def __init__(self, spec: JobSpec, device: Device) -> None:
        self._spec, self._device = spec, device
        self.windows: list[int] = []
        self.fingerprints: dict[str, str] = {}

    @property
    def context_window(self) -> int:
        """The smallest among the language models that this worker runs; 0 if it runs none."""
        return min(self.windows, default=0)

    @cached_property
    def tokenizer(self) -> Any:
        return loading.load_tokenizer(self._spec.models.actor.path, self._spec.path_field("actor"))

    @cached_property
    def actor(self) -> Versioned[Policy]:
        path, field = self._spec.models.actor.path, self._spec.path_field("actor")
        self._admit("actor", policy := loading.load_policy(path, field, self._device, self._spec.sampling), path)
        return Versioned("actor", policy)

    @cached_property
    def critic(self) -> Versioned[Critic] | None:
        if not self._spec.critic:
            return None
        path, field = self._spec.critic.path, self._spec.path_field("critic")
        self._admit("critic", model := loading.load_critic(path, field, self._device, self._spec.training.seed), path)
        return Versioned("critic", model)

    @cached_property
    def reference(self) -> Policy | None:
        if not self._spec.reference:
            return None
        path, field = self._spec.reference.path, self._spec.path_field("reference")
        self._admit("reference", policy := loading.load_policy(path, field, self._device, self._spec.sampling), path)
        self.park(loading.freeze(policy).module)
        return policy

    def note(self, role: str, tensors: Iterable[torch.Tensor], window: int) -> None:
        self.fingerprints[f"spec.models.{role}"] = loading.fingerprint(tensors)
        self.windows.append(window)

    def park(self, frozen: torch.nn.Module) -> None:
        if self._device.is_gpu:
            self._device.frozen.add(frozen)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        ids = encode_prompt(self.tokenizer, prompt)
        if not ids:
            raise ValueError("the prompt has no tokens")
        if max(ids) >= self._vocabulary:
            raise ValueError(f"the tokenizer gives the id {max(ids)}, for which the actor has no embedding")
        return ids

    @cached_property
    def _vocabulary(self) -> int:
        return int(transformers.AutoConfig.from_pretrained(self._spec.models.actor.path).vocab_size)

    def _admit(self, role: str, model: TokenModel, path: str) -> None:
        """Every language model reads the actor's token ids."""
        self.note(role, model.module.parameters(), model.config.max_position_embeddings)
        if path == self._spec.models.actor.path:
            return
        field, held = self._spec.path_field(role), model.config.vocab_size
        if not self.tokenizer.get_vocab().items() <= loading.load_tokenizer(path, field).get_vocab().items():
            raise UserError(f"{field}: {path} reads the actor's token ids, and its tokenizer is not the actor's")
        if held < self._vocabulary:
            raise UserError(f"{field}: {path} has {held} embeddings; the actor samples {self._vocabulary} ids")
