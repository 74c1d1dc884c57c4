"""Runs a manifest as GRPO is commonly written on transformers: `generate`, padded batches and mixed precision."""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhfuse.data.order import row_order
from rlhfuse.data.rows import Row, column_names, read_rows
from rlhfuse.reward_function import Completion, RewardFunction
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.loading import load_job
from rlhfuse_services.modeling.device import Device


class Padded(NamedTuple):
    """Prompts are padded on the left, and completions on the right."""

    ids: Tensor
    mask: Tensor
    prompt_width: int

    @property
    def completion_mask(self) -> Tensor:
        return self.mask[:, self.prompt_width :]

    def split(self, rows: int) -> list["Padded"]:
        """Each part is only as wide as its own longest sample."""
        parts = zip(self.ids.split(rows), self.mask.split(rows), strict=True)
        ends = (self.prompt_width + int(mask.sum(1).max()) for mask in self.completion_mask.split(rows))
        return [Padded(i[:, :end], m[:, :end], self.prompt_width) for (i, m), end in zip(parts, ends, strict=True)]


class PlainGrpo:
    def __init__(self, spec: JobSpec, columns: Sequence[str], micro_batch: int) -> None:
        self._spec, self._micro_batch, self._device = spec, micro_batch, Device.pick(0, 1)
        path, device = spec.models.actor.path, self._device
        self._tokenizer: Any = AutoTokenizer.from_pretrained(path, padding_side="left")
        self._actor = self._load(path, torch.float32)
        self._reference = self._load(spec.reference.path, device.dtype) if spec.reference else None
        self._optimizer = torch.optim.AdamW(self._actor.parameters(), spec.training.learning_rate, fused=True)
        (reward,) = spec.reward_functions.values()
        self._reward = RewardFunction(reward, "reward", columns)

    def step(self, prompts: Sequence[Row]) -> dict[str, float]:
        rows, began = [row for row in prompts for _ in range(self._spec.algorithm.group_size)], self._now()
        batch = self._generate(rows)
        generated, parts = self._now(), batch.split(self._micro_batch)
        advantages = self._advantages(rows, batch).split(self._micro_batch)
        with torch.no_grad():
            references = [self._logprobs(self._reference, part) if self._reference else None for part in parts]
        scored, tokens = self._now(), int(batch.completion_mask.sum())
        for part, advantage, reference in zip(parts, advantages, references, strict=True):
            logprobs = self._logprobs(self._actor, part)
            losses = -(logprobs - logprobs.detach()).exp() * advantage[:, None]
            if reference is not None:
                losses = losses + self._spec.kl_in_loss * ((reference - logprobs).expm1() - (reference - logprobs))
            ((losses * part.completion_mask).sum() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(self._actor.parameters(), self._spec.training.max_grad_norm or torch.inf)
        self._optimizer.step()
        self._optimizer.zero_grad()
        ended = self._now()
        return {
            "step_seconds": ended - began,
            "generation_seconds": generated - began,
            "scoring_seconds": scored - generated,
            "training_seconds": ended - scored,
            "completion_tokens": tokens,
        }

    def _load(self, path: str, dtype: torch.dtype) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
        return model.to(self._device.place)

    def _now(self) -> float:
        self._device.synchronize()
        return time.perf_counter()

    def _generate(self, rows: Sequence[Row]) -> Padded:
        sampling = self._spec.sampling
        prompts = self._tokenizer([row.prompt for row in rows], padding=True, return_tensors="pt")
        prompt_ids, prompt_mask = (prompts[name].to(self._device.place) for name in ("input_ids", "attention_mask"))
        settings = sampling.model_dump(by_alias=False) | {"do_sample": True, "top_k": sampling.top_k or 0}
        with self._device.autocast():
            ids = self._actor.generate(prompt_ids, attention_mask=prompt_mask, **settings)
        stops = (ids[:, prompt_ids.shape[1] :] == self._tokenizer.eos_token_id).long()
        return Padded(ids, torch.cat([prompt_mask, (stops.cumsum(1) == stops).long()], dim=1), prompt_ids.shape[1])

    def _advantages(self, rows: Sequence[Row], batch: Padded) -> Tensor:
        lengths = batch.completion_mask.sum(1).tolist()
        samples = [ids[:n] for ids, n in zip(batch.ids[:, batch.prompt_width :].tolist(), lengths, strict=True)]
        completions = [
            Completion(row.prompt, row.columns, self._tokenizer.decode(ids), ids)
            for row, ids in zip(rows, samples, strict=True)
        ]
        rewards = self._device.tensor(self._reward([completions]), torch.float32)
        groups = rewards.view(-1, self._spec.algorithm.group_size)
        return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()

    def _logprobs(self, model: Any, part: Padded) -> Tensor:
        completions, positions = part.ids[:, part.prompt_width :], (part.mask.cumsum(1) - 1).clamp(min=0)
        with self._device.autocast():
            logits: Tensor = model(
                part.ids, part.mask, position_ids=positions, use_cache=False, logits_to_keep=completions.shape[1] + 1
            ).logits
        logprobs = (logits[:, :-1].float() / self._spec.sampling.temperature).log_softmax(2)
        return logprobs.gather(2, completions[..., None]).squeeze(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    spec = load_job(arguments.manifest, arguments.set).spec
    training, rows = spec.training, read_rows(spec.data)

    torch.manual_seed(training.seed)
    loop = PlainGrpo(spec, list(column_names(rows)), arguments.micro_batch)
    order = row_order(len(rows), shuffle=spec.data.shuffle, seed=training.seed)
    lines = [loop.step([rows[next(order)] for _ in range(training.prompts_per_step)]) for _ in range(training.steps)]
    (arguments.output / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


if __name__ == "__main__":
    main()
