"""Reads each step's metrics for signs that the job is not learning: says so, and fails it when they persist."""

from collections.abc import Callable, Sequence

from rlhfuse.errors import UserError
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import reward_names
from rlhfuse_services.coordinator.metrics import MetricsLine
from rlhfuse_services.coordinator.rewards import first_failure
from rlhfuse_services.samples import Group

PATIENCE_STEPS = 3
_NOTABLE_GAP, _FATAL_GAP = 0.1, 1.0


class Vitals:
    def __init__(self, spec: JobSpec, earlier: Sequence[MetricsLine], say: Callable[[str], None]) -> None:
        self._spec, self._say = spec, say
        # A run of one or two steps must not pass for a success either.
        self._patience = min(PATIENCE_STEPS, spec.training.steps)
        self._recent = list(earlier[-self._patience :])
        self._updates = sum(line["updates"] for line in earlier)
        self._said: set[str] = set()

    def check(self, line: MetricsLine, groups: Sequence[Group]) -> None:
        self._recent = [*self._recent, line][-self._patience :]
        self._updates += line["updates"]
        self._check_rewards(line, groups)
        self._check_updates(line)
        self._check_sampler(line)

    def _check_rewards(self, line: MetricsLine, groups: Sequence[Group]) -> None:
        if line["failed_rewards"]:
            cause = first_failure(groups, self._spec)
            self._say(
                f"step {line['step']}: {line['failed_rewards']} of {line['samples']} samples have no reward "
                f"and are left out; {cause}"
            )
            if self._persists(lambda recent: 2 * recent["failed_rewards"] > recent["samples"]):
                raise UserError(f"most rewards have failed for {self._patience} step(s) running; {cause}")
        for name in reward_names(self._spec.rewards):
            if self._persists(lambda recent, key=f"rewards/{name}": recent.get(key) is None):
                self._say_once(f"the reward '{name}' has given no sample a value for {self._patience} step(s) running")
        if self._persists(lambda recent: recent["reward_std"] == 0):
            self._say_once(f"all samples have had the same reward for {self._patience} step(s) running")

    def _check_updates(self, line: MetricsLine) -> None:
        if line["non_finite_updates"]:
            self._say(
                f"step {line['step']}: {line['non_finite_updates']} update(s) skipped: the gradient is not finite"
            )
            if self._persists(lambda recent: recent["non_finite_updates"] and not recent["updates"]):
                raise UserError(
                    f"no gradient has been finite for {self._patience} step(s) running; "
                    "lower spec.training.learningRate, and start again in another folder"
                )
        if empty := line["skipped_updates"] - line["non_finite_updates"]:
            self._say(f"step {line['step']}: {empty} update(s) skipped: every sample was failed, masked or tied")
        if line["step"] == self._spec.training.steps and not self._updates:
            raise UserError("every update of the run was skipped, so there is no trained model to write")

    def _check_sampler(self, line: MetricsLine) -> None:
        """By the mean: in bfloat16, a rare token's gap may be large."""
        if (gap := line["logprob_gap_mean"] or 0) > _NOTABLE_GAP:
            differing = f"the sampler's log-probabilities differ from the trainer's by {gap:.2g} on average"
            self._say(f"step {line['step']}: {differing}")
            if self._persists(lambda recent: (recent.get("logprob_gap_mean") or 0) > _FATAL_GAP):
                raise UserError(f"{differing}, so it runs another model; try another spec.workers.generation.engine")

    def _persists(self, sign: Callable[..., object]) -> bool:
        return len(self._recent) == self._patience and all(map(sign, self._recent))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)
