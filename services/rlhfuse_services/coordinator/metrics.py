"""One step's line of metrics.jsonl. A mean over nothing is null."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from rlhfuse.planning.learning_rate import share_of_peak
from rlhfuse.planning.trace import Trace
from rlhfuse.planning.work import Activity
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import reward_names
from rlhfuse_services.coordinator.migrator import Migrations
from rlhfuse_services.coordinator.rewards import usable_value
from rlhfuse_services.coordinator.updates import Outcome, Update
from rlhfuse_services.samples import Group, Sample, samples_of

MetricsLine = dict[str, Any]


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(finite) if finite else None


class StepMetrics:
    def __init__(self, spec: JobSpec, step: int) -> None:
        self._spec, self._step = spec, step
        self.began = time.perf_counter()
        self._updates: list[tuple[Update, Outcome]] = []
        self.stage_seconds = dict.fromkeys(("generation", "scoring", "training", "sync"), 0.0)
        self.skipped_prompts = 0
        self.migrations = Migrations()
        self.early_tokens = Counter[Activity]()
        """Completion tokens whose scoring or gradient began while other samples were unfinished."""

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stage_seconds[stage] += time.perf_counter() - began

    def add_update(self, update: Update, outcome: Outcome) -> None:
        self._updates.append((update, outcome))

    def finish(self, groups: Sequence[Group], trace: Trace, migration_ratio: float) -> MetricsLine:
        seconds = time.perf_counter() - self.began
        samples = list(samples_of(groups))
        return {
            "step": self._step,
            "step_seconds": seconds,
            **{f"{stage}_seconds": spent for stage, spent in self.stage_seconds.items()},
            "idle_share": trace.idle_share(seconds),
            **self._of_rewards(samples),
            **self._of_updates(),
            "samples": len(samples),
            "prompt_tokens": sum(len(group.prompt_ids) for group in groups),
            "completion_tokens": sum(sample.length for sample in samples),
            "truncated_samples": sum(not sample.stopped for sample in samples),
            "skipped_prompts": self.skipped_prompts,
            "migration_ratio": migration_ratio,
            **vars(self.migrations),
            "early_scored_tokens": self.early_tokens[Activity.SCORE],
            "early_gradient_tokens": self.early_tokens[Activity.GRADIENT],
        }

    def _of_rewards(self, samples: Sequence[Sample]) -> MetricsLine:
        rewards = [sample.reward for sample in samples if sample.reward is not None]
        return {
            "reward_mean": _mean(rewards),
            "reward_std": pstdev(rewards) if rewards else None,
            **{
                f"rewards/{name}": _mean(usable_value(sample.scores[index]) for sample in samples)
                for index, name in enumerate(reward_names(self._spec.rewards))
            },
            "kl": _kl([sample for sample in samples if sample.reward is not None]) if self._spec.reference else None,
            "failed_rewards": len(samples) - len(rewards),
            "cut_reward_inputs": sum(score.input_was_cut for sample in samples for score in sample.scores),
        }

    def _of_updates(self) -> MetricsLine:
        run = [(update, outcome) for update, outcome in self._updates if update.groups]
        totals = [total for _, outcome in run for total in outcome.totals]
        tokens = sum(sample.length for update, _ in run for sample in samples_of(update.groups))
        compared = sum(total.compared_tokens for total in totals)
        applied = sum(all(map(math.isfinite, outcome.gradient_norms.values())) for _, outcome in run)
        line = {
            "loss": _mean(sum(t.policy_loss for t in outcome.totals) / update.denominator for update, outcome in run),
            "grad_norm": _mean(outcome.gradient_norms["actor"] for _, outcome in run),
            "learning_rate": self._spec.training.learning_rate * share_of_peak(self._spec.training, self._step),
            "clip_share": sum(total.clipped_tokens for total in totals) / tokens if tokens else None,
            "logprob_gap": max((total.logprob_gap for total in totals), default=0.0),
            "logprob_gap_mean": sum(total.summed_logprob_gap for total in totals) / compared if compared else None,
            "updates": applied,
            "skipped_updates": len(self._updates) - applied,
            "non_finite_updates": len(run) - applied,
        }
        if self._spec.workers.trainer.is_in_step:
            predictions = [outcome.predicted_seconds for _, outcome in run if outcome.predicted_seconds is not None]
            line["predicted_training_seconds"] = sum(predictions) if run and len(predictions) == len(run) else None
        if self._spec.critic:
            line["value_loss"] = _mean(
                sum(t.value_loss for t in out.totals) / update.denominator for update, out in run
            )
            line["critic_grad_norm"] = _mean(outcome.gradient_norms["critic"] for _, outcome in run)
        return line


def _kl(samples: Sequence[Sample]) -> float | None:
    """The k3 estimate per token, for the weights that sampled."""
    if not samples:
        return None
    log_ratios = np.concatenate([sample.reference_logprobs - sample.logprobs for sample in samples], dtype=np.float64)
    return float(np.mean(np.expm1(log_ratios) - log_ratios))
