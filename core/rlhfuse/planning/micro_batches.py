"""Cuts samples into micro-batches with no padding, and each prompt computed once.

A prompt less its last token is a prefix. Each sample's rows start with that last token, so it has exactly one row for
each completion token, and needs only keys and values from the prefix.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rlhfuse.planning.batching import cut_by_budget
from rlhfuse.planning.work import Part, Phase, Work

Prefixes = Mapping[int, int]
"""Their lengths, by group."""


@dataclass(frozen=True)
class MicroBatch:
    """Those that share prefixes must go forward in their order, and backward in their order too."""

    parts: Sequence[Part] = ()
    inline: Prefixes = field(default_factory=dict)
    """Computed in the samples' own pass."""
    opens: Prefixes = field(default_factory=dict)
    """Computed in a pass before it, and kept for the micro-batches that follow."""
    closes: Prefixes = field(default_factory=dict)
    """Their gradients are whole after this one, and go back in a pass after it."""

    @property
    def completion_tokens(self) -> int:
        return sum(sum(part.lengths.values()) for part in self.parts)

    def apart(self, phase: Phase) -> Prefixes:
        return self.opens if phase is Phase.FORWARD else self.closes

    def rows(self, phase: Phase) -> int:
        """Of what crosses between stages: prefixes apart, inline prefixes, then completions."""
        return sum(self.apart(phase).values()) + sum(self.inline.values()) + self.completion_tokens

    def work(self, phase: Phase) -> Work:
        if phase is Phase.LOSS:
            return Work(1, self.completion_tokens)
        prefixes = map(Work.of_sequence, [*self.apart(phase).values(), *self.inline.values()])
        completions = (Work.of_sequence(n, part.prompt) for part in self.parts for n in part.lengths.values())
        return Work.total([Work(1 + any(self.apart(phase).values())), *prefixes, *completions])


def tokens_of(part: Part) -> int:
    return part.prompt - 1 + sum(part.lengths.values())


def cut(parts: Sequence[Part], budget: int) -> list[MicroBatch]:
    batches = [_alone(pack) for pack in cut_by_budget([p for p in parts if tokens_of(p) <= budget], tokens_of, budget)]
    large = [part for part in parts if tokens_of(part) > budget]
    for wave in cut_by_budget(large, lambda part: part.prompt - 1, -(-budget // 2)):  # held through all their packs
        packs, prefixes = list(_packs(wave, budget)), _prefixes(wave)
        for pack in packs:
            opens, closes = (prefixes if pack is end else {} for end in (packs[0], packs[-1]))
            batches.append(MicroBatch(pack, opens=opens, closes=closes))
    return batches


def cut_into_single_passes(parts: Sequence[Part], budget: int) -> list[MicroBatch]:
    """A group that is too large repeats its prompt, for at least as many completion tokens each time."""
    pieces = [pack[0] for part in parts for pack in _packs([part], max(budget - part.prompt + 1, part.prompt))]
    return [_alone(_by_group(pack)) for pack in cut_by_budget(pieces, tokens_of, budget)]


def _alone(parts: Sequence[Part]) -> MicroBatch:
    return MicroBatch(parts, inline=_prefixes(parts))


def _prefixes(parts: Iterable[Part]) -> Prefixes:
    return {part.group: part.prompt - 1 for part in parts}


def _packs(parts: Sequence[Part], budget: int) -> Iterator[list[Part]]:
    samples = [part.only([member]) for part in parts for member in part.lengths]
    return map(_by_group, cut_by_budget(samples, lambda sample: sum(sample.lengths.values()), budget))


def _by_group(parts: Sequence[Part]) -> list[Part]:
    lengths: dict[tuple[int, int], dict[int, int]] = {}
    for part in parts:
        lengths.setdefault((part.group, part.prompt), {}).update(part.lengths)
    return [Part(*group, members) for group, members in lengths.items()]
