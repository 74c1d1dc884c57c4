"""What can be learned about a model from its small files, before any weights are fetched."""

import contextlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from rlhfuse import hub
from rlhfuse.errors import UserError, suggest
from rlhfuse.spec.rewards import ModelReward

# Each is tested against transformers' own forward pass.
FAMILIES = ("gemma", "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3")
_UNSUPPORTED_SETTINGS = ("add_cross_attention", "quantization_config", "use_bidirectional_attention")
# Their frequencies follow the longest sequence in the batch, so a sample's result would depend on its neighbours.
_BATCH_DEPENDENT_ROPE = ("dynamic", "longrope")


def _read(path: str, name: str) -> bytes:
    return (Path(path, name) if Path(path).is_absolute() else Path(hf_hub_download(path, name))).read_bytes()


def has_chat_template(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if json.loads(_read(path, "tokenizer_config.json")).get("chat_template"):
            return True
    with contextlib.suppress(OSError):
        return bool(_read(path, "chat_template.jinja"))
    return False


def read_config(path: str, field: str) -> dict[str, Any]:
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise UserError(f"{field}: there is no folder {path}")
    try:
        config = json.loads(_read(path, "config.json"))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise hub.kind_of_failure(error)(
            f"{field}: '{path}' is neither a folder beside the manifest nor a model that the hub will serve. "
            f"{hub.ADVICE} ({type(error).__name__})"
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"{field}: cannot read the config.json of {path}: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"{field}: the config.json of {path} is not a JSON object")
    return config


def check_language_model(config: dict[str, Any], path: str, field: str) -> None:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"{field}: {path} is a '{family}' model; the torch engine runs {', '.join(FAMILIES)}")
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            raise UserError(f"{field}: {path} sets {setting}, which the torch engine cannot run")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for layer_rope in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = layer_rope.get("rope_type", layer_rope.get("type"))
        if kind in _BATCH_DEPENDENT_ROPE:
            raise UserError(f"{field}: {path} uses '{kind}' rotary scaling, which the torch engine cannot run")


def reward_output(config: dict[str, Any], reward: ModelReward, field: str) -> int:
    """Which of the model's outputs is the reward."""
    architectures = config.get("architectures") or []
    if architectures and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise UserError(f"{field}.path: {reward.path} is a {architectures[0]}, not a sequence classifier")
    names = config.get("id2label") or {index: f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    outputs = {str(name): int(index) for index, name in names.items()}
    if reward.label is None:
        if len(names) > 1:
            raise UserError(f"{field}.label: is required, as {reward.path} has the labels {', '.join(outputs)}")
        return 0
    if reward.label not in outputs:
        raise UserError(f"{field}.label: {reward.path} has no label '{reward.label}'; {suggest(reward.label, outputs)}")
    return outputs[reward.label]
