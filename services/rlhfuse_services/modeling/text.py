"""Text and chat messages to token ids, with one BOS at most, and back."""

from typing import Any

from rlhfuse.data.rows import Prompt


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's own special tokens."""
    ids: list[int] = tokenizer(text, verbose=False).input_ids
    writes_own_bos = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
    if writes_own_bos and len(ids) > len(_encode_bare(tokenizer, text)) and ids[0] == ids[1]:
        return ids[1:]
    return ids


def encode_messages(tokenizer: Any, messages: list[dict[str, Any]], **options: bool) -> list[int]:
    """With the special tokens that the chat template writes, and no others."""
    return _encode_bare(tokenizer, tokenizer.apply_chat_template(messages, tokenize=False, **options))


def encode_prompt(tokenizer: Any, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        ids = encode_text(tokenizer, prompt)
        appended_eos = ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token)
        return ids[:-1] if appended_eos else ids
    continues = prompt[-1]["role"] == "assistant"
    return encode_messages(tokenizer, prompt, add_generation_prompt=not continues, continue_final_message=continues)


def decode_completion(tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> tuple[str, str]:
    """The text, and the space before it that SentencePiece drops when a completion is decoded by itself."""
    tail = prompt_ids[-8:]
    text, before, joined = (
        tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for part in (ids, tail, tail + ids)
    )
    return text, " " if joined == f"{before} {text}" else ""


def _encode_bare(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return ids


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    for ids in (model.generation_config.eos_token_id, model.config.eos_token_id, tokenizer.eos_token_id):
        if ids is not None:
            return [ids] if isinstance(ids, int) else list(ids)
    return []
