"""Real transformers models and tokenizers, small enough to train in a test."""

import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END_OF_TURN, UNKNOWN = range(4)
SPECIAL = ["<s>", "</s>", "<end>", "<unk>"]
# "ab" is never what the tokenizer makes of its own text, so a sample that holds it re-encodes to other ids.
PIECES = [*string.ascii_lowercase, " ", ":", "ab"]
VOCABULARY = len(SPECIAL) + len(PIECES)
WINDOW = 96
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)

_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILY_SETTINGS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": 5},
    "qwen2": _GROUPED | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma": _GROUPED | {"num_key_value_heads": 1},
    "gemma2": _GROUPED | _ALTERNATING | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 3.0},
    "gemma3_text": _GROUPED | _ALTERNATING | {"query_pre_attn_scalar": 4},
}


def tokenizer(pieces=PIECES, template="<s> $A", chat_template=CHAT_TEMPLATE):
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate([*SPECIAL, *pieces])}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **named)


def save(folder, family="llama", kind=transformers.AutoModelForCausalLM, seed=0, dtype=torch.float32, **settings):
    words = settings.pop("tokenizer", None) or tokenizer()
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": WINDOW}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    settings = shape | ids | {"initializer_range": 0.15} | FAMILY_SETTINGS.get(family, {}) | settings
    torch.manual_seed(seed)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for tensor in model.parameters():  # norms and biases start at values that would hide a mistake
            tensor += 0.05 * torch.randn_like(tensor)
    if model.can_generate():
        model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def save_classifier(folder, family="llama", num_labels=1, **settings):
    return save(folder, family, transformers.AutoModelForSequenceClassification, num_labels=num_labels, **settings)
