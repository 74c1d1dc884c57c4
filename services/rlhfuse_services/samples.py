"""The units of work. A sample gains fields as it moves through generation, scoring and the coordinator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from rlhfuse.planning.work import Part
from rlhfuse.spec.job import JobSpec

TokenIds = NDArray[np.int32]
PerToken = NDArray[np.float32]


def _absent() -> PerToken:
    return np.empty(0, np.float32)


@dataclass(frozen=True)
class Score:
    """One reward's verdict. With neither a value nor a failure, the function returned None."""

    value: float | None = None
    failure: str = ""
    input_was_cut: bool = False


@dataclass(eq=False)
class Sample:
    member: int
    weight_version: int
    completion_ids: TokenIds
    logprobs: PerToken
    stopped: bool

    completion: str = ""
    scores: list[Score] = field(default_factory=list)
    reference_logprobs: PerToken = field(default_factory=_absent)
    values: PerToken = field(default_factory=_absent)

    reward: float | None = None
    advantages: PerToken = field(default_factory=_absent)
    returns: PerToken = field(default_factory=_absent)
    loss_weight: float = 1.0

    @property
    def length(self) -> int:
        return len(self.completion_ids)

    def moves_the_actor(self, spec: JobSpec) -> bool:
        """With no advantage and no KL term, its gradient is exactly zero."""
        return bool(spec.kl_in_loss or self.advantages.any())


@dataclass(eq=False)
class Group:
    index: int
    prompt_index: int
    prompt_ids: TokenIds
    row_json: str = ""
    samples: list[Sample] = field(default_factory=list)

    @property
    def part(self) -> Part:
        return Part(self.index, len(self.prompt_ids), {sample.member: sample.length for sample in self.samples})


def samples_of(groups: Iterable[Group]) -> Iterator[Sample]:
    return (sample for group in groups for sample in group.samples)


def keeping(groups: Iterable[Group], wanted: Callable[[Group, Sample], bool]) -> list[Group]:
    """The groups with only the wanted samples, less those that have none. Samples are shared, not copied."""
    thinned = (replace(group, samples=[s for s in group.samples if wanted(group, s)]) for group in groups)
    return [group for group in thinned if group.samples]


def parts_by_model(groups: Sequence[Group], spec: JobSpec) -> dict[str, list[Part]]:
    """The samples that each trained model takes a pass over."""
    learning = {"actor": keeping(groups, lambda _, sample: sample.moves_the_actor(spec)), "critic": groups}
    return {model: [group.part for group in learning[model]] for model in spec.trained}


def select(groups: Mapping[int, Group], parts: Iterable[Part]) -> list[Group]:
    """The samples that the parts stand for, by member."""

    def samples(part: Part) -> list[Sample]:
        return sorted((s for s in groups[part.group].samples if s.member in part.lengths), key=lambda s: s.member)

    return [replace(groups[part.group], samples=samples(part)) for part in parts]
