"""Loads models and tokenizers, and refuses those that would run but give a wrong result."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from rlhfuse.errors import JobError, UserError
from rlhfuse.seeds import Purpose, random_stream
from rlhfuse.spec.training import Sampling
from rlhfuse_services.modeling.attention import IMPLEMENTATION
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.models import VALUE_HEAD, Critic, Policy
from rlhfuse_services.modeling.transformers_stage import TransformersStage


@contextmanager
def blaming(field: str, path: str) -> Iterator[None]:
    # A damaged or partial model folder raises whatever the library that reads the bad file raises.
    try:
        yield
    except Exception as error:
        kind = UserError if Path(path).is_absolute() else JobError  # a download that broke off may work next time
        raise kind(f"{field}: cannot load {path}: {error!s:.600}") from None


def load_tokenizer(path: str, field: str) -> Any:
    with blaming(field, path):
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    # Without tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{field}: {path} holds no tokenizer")
    return tokenizer


def load_module(
    kind: Any, path: str, field: str, device: Device, may_lack: Collection[str] = (), **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """The model in float32 without dropout, and the names of the weights that its files did not hold."""
    with blaming(field, path):
        module, report = kind.from_pretrained(
            path, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
        )
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    refuse_lacking(lacking.difference(may_lack), path, field)
    for tensor in module.parameters():
        # Weights come mapped from their file, which may be unaligned, or be replaced while the job runs.
        tensor.data = tensor.data.to(device.place, copy=True)
    return module.to(device.place).eval(), lacking


def refuse_lacking(names: Collection[str], path: str, field: str) -> None:
    if names:
        raise UserError(f"{field}: {path} lacks weights, which would be random: {', '.join(sorted(names)[:5])}")


def load_policy(path: str, field: str, device: Device, sampling: Sampling) -> Policy:
    module, _ = load_module(AutoModelForCausalLM, path, field, device, attn_implementation=IMPLEMENTATION)
    return Policy(TransformersStage(module, device), sampling)


def load_critic(path: str, field: str, device: Device, seed: int) -> Critic:
    options = {"attn_implementation": IMPLEMENTATION, "num_labels": 1, "ignore_mismatched_sizes": True}
    module, lacking = load_module(AutoModelForSequenceClassification, path, field, device, [VALUE_HEAD], **options)
    if lacking:
        module.get_parameter(VALUE_HEAD).data = new_value_head(module.config.hidden_size, seed).to(device.place)
    return Critic(TransformersStage(module, device))


def new_value_head(width: int, seed: int) -> torch.Tensor:
    """Small, so that the first values are near 0 whatever the scale of the hidden states."""
    return torch.tensor(random_stream(seed, Purpose.VALUE_HEAD).normal(0, 1 / width, (1, width)), dtype=torch.float32)


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Tells one set of weights from another by a sample of every tensor, whatever they are named."""
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    samples = sorted(tensor[:: len(tensor) // 1021 + 1].float().cpu().numpy().tobytes() for tensor in flat)
    return hashlib.sha256(b"".join(samples)).hexdigest()


def freeze(policy: Policy) -> Policy:
    """Halves the matrices wherever that changes no result: they hold bfloat16 values, or are rounded to them in use."""
    embeddings = [module.weight for module in policy.module.modules() if isinstance(module, torch.nn.Embedding)]
    for tensor in policy.module.requires_grad_(False).parameters():
        if tensor.dim() == 2 and all(tensor is not embedding for embedding in embeddings):
            narrow = tensor.data.bfloat16()
            if policy.device.dtype is torch.bfloat16 or torch.equal(narrow.float(), tensor):
                tensor.data = narrow
    return policy
