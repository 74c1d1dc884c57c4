"""Shares samples out among workers so that they all finish together."""

from collections.abc import Iterable, Sequence

from rlhfuse.planning.costs import Rate
from rlhfuse.planning.work import Part, Work

_BY_TOKENS = Rate(0, 1)


def level(seconds: float, free_in: Iterable[float]) -> float:
    """When `seconds` of work would end, if workers that are free after these waits shared it perfectly."""
    end, sharing = float("inf"), 0
    for wait in sorted(free_in):
        if wait >= end:
            break
        seconds, sharing = seconds + wait, sharing + 1
        end = seconds / sharing
    return end


def take(pool: dict[int, Part], seconds: float, rate: Rate, *, may_split: bool = True) -> list[Part]:
    """Removes about `seconds` of work from the pool, and at least one sample.

    Splitting a group computes its prompt twice, so at most one is split, and only to save more than that.
    """

    def overhead(part: Part) -> float:
        return rate.per_call + rate.seconds(Work.of_sequence(part.prompt))

    taken, left = list[Part](), list[Part]()
    for part in sorted(pool.values(), key=lambda part: (-rate.seconds(part.work), part.group)):
        if rate.seconds(part.work) <= seconds + overhead(part) or not (taken or may_split):
            taken.append(pool.pop(part.group))
            seconds -= rate.seconds(part.work)
        else:
            left.append(part)
    if left and may_split and (not taken or seconds > overhead(left[0])):
        part, members = left[0], set[int]()
        seconds -= rate.seconds(Work.of_sequence(part.prompt)) / 2  # the others' share grows by it too
        for member, length in sorted(part.lengths.items(), key=lambda pair: -pair[1]):
            cost = rate.seconds(Work.of_sequence(length, part.prompt))
            if cost <= seconds or not (taken or members):
                members.add(member)
                seconds -= cost
        if members:
            taken.append(pool.pop(part.group).only(members))
            if rest := part.lengths.keys() - members:
                pool[part.group] = part.only(rest)
    return sorted(taken, key=lambda part: part.group)


def share_out(parts: Sequence[Part], workers: int) -> list[list[Part]]:
    """Near-equal tokens for workers that are all free. It depends on no measurement, so it is the same in every run."""
    pool, shares = {part.group: part for part in parts}, []
    for remaining in range(workers, 0, -1):
        shares.append(take(pool, sum(part.work.units for part in pool.values()) / remaining, _BY_TOKENS))
    return shares
