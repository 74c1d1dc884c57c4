"""Models of real shapes with random weights, whose samples have a long tail of lengths on any engine."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
# The sizes of Qwen2.5 up to 3B, and of Llama 3. All are built as Llamas, since a Qwen must have Qwen's tokenizer.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512, True),
    "0.5B": (896, 4864, 24, 14, 2, 151_936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936, True),
    "3B": (2048, 11_008, 36, 16, 2, 151_936, True),
    "8B": (4096, 14_336, 32, 32, 8, 128_256, False),
}
_STOP, _PAD = 0, 1
_LOUD = 2.0**14  # far above what the layers add to a hidden state


def word(token_id: int) -> str:
    return f"<{token_id}>"


def save(shape: str, mean_length: float, folder: Path) -> None:
    sizes = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    ids = {"bos_token_id": None, "eos_token_id": _STOP, "pad_token_id": _PAD}
    config = AutoConfig.for_model("llama", **sizes, **ids, max_position_embeddings=32_768)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    _stop_at_random(model, 1 / mean_length)
    model.save_pretrained(folder)

    words = Tokenizer(models.WordLevel({word(i): i for i in range(config.vocab_size)}, unk_token=word(_PAD)))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=word(_STOP), pad_token=word(_PAD)).save_pretrained(folder)


@torch.no_grad()
def _stop_at_random(model: Any, chance: float) -> None:
    """Lengths are then geometric: one sample in 100 is over 6 times as long as the median.

    One loud feature sets the final norm, so it reaches the head as a constant, which gives the stop token its lead.
    """
    config, head = model.config, model.get_output_embeddings().weight
    model.get_input_embeddings().weight[:, 0] = head[:, 0] = _LOUD
    head[_STOP, 0] = 2 * _LOUD
    lead = math.log((config.vocab_size - 1) * chance / (1 - chance))
    model.model.norm.weight[0] = lead / _LOUD / math.sqrt(config.hidden_size)
