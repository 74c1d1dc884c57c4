"""Runs a manifest on TRL's GRPOTrainer, and writes a metrics.jsonl with rlhfuse's names."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlhfuse.data.order import row_order
from rlhfuse.data.rows import Row, column_names, read_rows
from rlhfuse.reward_function import Completion, RewardFunction
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.loading import load_job
from rlhfuse.spec.rewards import ModelReward, Reward
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.reward.model_reward import ModelRewardSource


class InlineDevice(Device):
    """A second thread would bring a second OpenMP team, and slow TRL down."""

    def run(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return work(*args, **kwargs)


def trl_reward(reward: Reward, rows: list[Row]) -> Callable[..., Any]:
    """rlhfuse's own reward code, so that both sides get the same rewards at the same cost."""
    device = InlineDevice(torch.device("cpu"))
    source = (
        ModelRewardSource(reward, "reward", device, device.token_budget(None))
        if isinstance(reward, ModelReward)
        else RewardFunction(reward, "reward", column_names(rows))
    )

    def score(row: list[int], completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        batch = [
            Completion(rows[index].prompt, rows[index].columns, c if isinstance(c, str) else c[0]["content"], ids)
            for index, c, ids in zip(row, completions, completion_ids, strict=True)
        ]
        return source([batch]) if isinstance(source, RewardFunction) else [s.value for s in source.score([batch])]

    return score


def trl_config(spec: JobSpec, micro_batch: int, output: Path) -> Any:
    algorithm, sampling, training = spec.algorithm, spec.sampling, spec.training
    return GRPOConfig(
        output_dir=str(output),
        use_cpu=not torch.cuda.is_available(),
        bf16=Device.pick(0, 1).dtype is torch.bfloat16,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        disable_dropout=True,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=training.prompts_per_step * algorithm.group_size // micro_batch,
        num_generations=algorithm.group_size,
        beta=algorithm.kl_coefficient,
        scale_rewards="group" if algorithm.normalize_advantages else "none",
        reward_weights=[reward.weight for reward in spec.rewards],
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        max_steps=training.steps,
        learning_rate=training.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=training.max_grad_norm or 0,
        seed=training.seed,
        shuffle_dataset=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to=[],
    )


class StepLog(TrainerCallback):
    def __init__(self, file: Path, samples_per_step: int) -> None:
        self._file, self._samples = file, samples_per_step
        self._seconds: dict[str, float] = {}

    def timed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            began = time.perf_counter()
            result = method(*args)
            self._seconds[name] = time.perf_counter() - began
            return result

        return wrapper

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_log(self, *_: Any, **details: Any) -> None:
        logs = details["logs"]
        if "reward" not in logs:
            return
        seconds = time.perf_counter() - self._began
        line = {
            "step_seconds": seconds,
            "generation_seconds": self._seconds["generation"],
            "scoring_seconds": self._seconds["rollout"] - self._seconds["generation"],
            "training_seconds": seconds - self._seconds["rollout"],
            "completion_tokens": round(logs["completions/mean_length"] * self._samples),
            "reward_mean": logs["reward"],
        }
        with self._file.open("a") as file:
            print(json.dumps(line), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    spec = load_job(arguments.manifest, arguments.set).spec
    training, rows = spec.training, read_rows(spec.data)

    order = row_order(len(rows), shuffle=spec.data.shuffle, seed=training.seed)  # the prompts that rlhfuse takes
    indices = [next(order) for _ in range(training.steps * training.prompts_per_step)]
    log = StepLog(arguments.output / "metrics.jsonl", training.prompts_per_step * spec.algorithm.group_size)
    trainer = GRPOTrainer(
        spec.models.actor.path,
        reward_funcs=[trl_reward(reward, rows) for reward in spec.rewards],
        args=trl_config(spec, arguments.micro_batch, arguments.output),
        train_dataset=Dataset.from_list([{"prompt": rows[index].prompt, "row": index} for index in indices]),
        callbacks=[log],
    )
    trainer._generate = log.timed("generation", trainer._generate)
    trainer._generate_and_score_completions = log.timed("rollout", trainer._generate_and_score_completions)
    trainer.train()


if __name__ == "__main__":
    main()
