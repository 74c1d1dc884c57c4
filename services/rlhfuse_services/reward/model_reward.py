"""A Hugging Face classifier or reward model. It gets text, so its tokenizer need not be the actor's."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification

from rlhfuse.model_config import read_config, reward_output
from rlhfuse.reward_function import Completion
from rlhfuse.spec.rewards import ModelReward
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.kernels import fit_kernels
from rlhfuse_services.modeling.loading import fingerprint, load_module, load_tokenizer
from rlhfuse_services.modeling.out_of_memory import SMALLER_PASSES, if_out_of_memory
from rlhfuse_services.modeling.text import encode_messages, encode_text
from rlhfuse_services.samples import Score

_MOST_PADDING = 0.25


class ModelRewardSource:
    def __init__(self, reward: ModelReward, field: str, device: Device, budget: int) -> None:
        self._reward, self._device, self._budget = reward, device, budget
        self._output = reward_output(read_config(reward.path, f"{field}.path"), reward, field)
        self._tokenizer = load_tokenizer(reward.path, f"{field}.path")
        self.module, _ = load_module(AutoModelForSequenceClassification, reward.path, f"{field}.path", device)
        self._config: Any = self.module.config.get_text_config()
        self.fingerprint = fingerprint(self.module.parameters())
        fit_kernels(self.module, device)
        for layer in self.module.modules():
            if isinstance(layer, torch.nn.Linear) and layer.out_features == self._config.num_labels:
                vars(layer)["forward"] = partial(_in_float32, layer)
        self._window = self._tokenizer.model_max_length
        if (positions := getattr(self._config, "max_position_embeddings", None) or 0) > 0:
            self._window = min(self._window, positions - _reserved_positions(self.module))

    def score(self, groups: Sequence[Sequence[Completion]]) -> list[Score]:
        completions = list(chain.from_iterable(groups))
        scores: dict[int, Score] = {}
        inputs: dict[int, list[int]] = {}
        for index, completion in enumerate(completions):
            try:
                inputs[index] = self._encode(completion)
            except TemplateError as error:
                scores[index] = Score(failure=f"the reward model's chat template refused the conversation: {error}")
        for batch in self._batches({index: min(len(ids), self._window) for index, ids in inputs.items()}):
            values = self._device.run(self._forward, [self._fit_window(inputs[index]) for index in batch])
            for index, value in zip(batch, values, strict=True):
                scores[index] = Score(value, input_was_cut=len(inputs[index]) > self._window)
        return [scores[index] for index in range(len(completions))]

    def _encode(self, completion: Completion) -> list[int]:
        prompt, text = completion.prompt, completion.text
        if self._reward.input == "conversation":
            if isinstance(prompt, str):
                text = prompt + completion.gap + text
            elif self._tokenizer.chat_template:
                return encode_messages(self._tokenizer, _conversation(prompt, completion))
            else:
                text = "\n\n".join(message["content"] for message in _conversation(prompt, completion))
        # A tokenizer that adds no special tokens gives nothing for an empty completion.
        return encode_text(self._tokenizer, text) or [self._tokenizer.eos_token_id or 0]

    def _fit_window(self, ids: list[int]) -> list[int]:
        """Cuts from the left, where the prompt is, and keeps a leading BOS or CLS."""
        if len(ids) <= self._window:
            return ids
        lead = ids[:1] if ids[0] in (self._tokenizer.bos_token_id, self._tokenizer.cls_token_id) else []
        return lead + ids[len(lead) - self._window :]

    def _batches(self, lengths: dict[int, int]) -> list[list[int]]:
        """Texts of similar length, within the token budget."""
        batches: list[list[int]] = []
        for index in sorted(lengths, key=lambda index: -lengths[index]):
            width = lengths[batches[-1][0]] if batches else 0
            if (
                not batches
                or (len(batches[-1]) + 1) * width > self._budget
                or lengths[index] < (1 - _MOST_PADDING) * width
            ):
                batches.append([])
            batches[-1].append(index)
        return batches

    @torch.inference_mode()
    @if_out_of_memory("in a reward model", SMALLER_PASSES)
    def _forward(self, rows: Sequence[list[int]]) -> list[float]:
        # A decoder is read at its last token that is not padding, so no text may end with the pad id, as EOS would.
        last_ids = {row[-1] for row in rows}
        pad = next(i for i in chain([self._tokenizer.pad_token_id], count()) if i is not None and i not in last_ids)
        self._config.pad_token_id = pad
        width = max(map(len, rows))
        ids = self._device.tensor([row + [pad] * (width - len(row)) for row in rows])
        mask = self._device.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        with self._device.autocast():
            outputs = self.module(input_ids=ids, attention_mask=mask).logits.double()
        if self._reward.label is not None:
            independent = outputs.shape[1] == 1 or self._config.problem_type == "multi_label_classification"
            outputs = outputs.sigmoid() if independent else outputs.softmax(1)
        values: list[float] = outputs[:, self._output].tolist()
        return values


def _in_float32(head: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """In bfloat16 a reward would have three digits, and close samples would tie."""
    with torch.autocast(hidden.device.type, enabled=False):
        return torch.nn.functional.linear(hidden.float(), head.weight, head.bias)


def _conversation(prompt: list[dict[str, Any]], completion: Completion) -> list[dict[str, Any]]:
    if prompt[-1]["role"] == "assistant":  # the completion went on with this message
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + completion.gap + completion.text}]
    return [*prompt, {"role": "assistant", "content": completion.text}]


def _reserved_positions(module: Any) -> int:
    """RoBERTa and its kin number positions from after the pad id."""
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
