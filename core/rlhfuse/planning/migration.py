"""Where the unfinished samples are gathered, and how they travel. `tuning` chooses when."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlhfuse.planning.costs import Costs
from rlhfuse.planning.work import Activity, Part, Work, one_pass
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import Mechanism

_TOLERATED_SLOWDOWN = 0.5  # of a decode step; the longest sample pays it on every token


class Move(NamedTuple):
    source: int
    destinations: Mapping[int, int]
    """By group. A group moves whole, so its prompt's cache is sent once."""


class Limits(NamedTuple):
    """On the samples that one worker decodes at once."""

    latency: int
    """Beyond this many a decode step takes much longer than it does for one."""
    memory: int

    @classmethod
    def of(cls, costs: Costs, longest_prompt: int, new_tokens: int, most_samples: int) -> "Limits":
        decode = costs.rates[Activity.DECODE]
        per_sample = decode.seconds(Work(0, 1, longest_prompt + new_tokens / 2))
        saturating = max(1, min(most_samples, int(_TOLERATED_SLOWDOWN * decode.per_call / per_sample)))
        return cls(saturating, costs.cache_tokens // (longest_prompt + new_tokens))


def gather(held: Mapping[int, Mapping[int, int]], limits: Limits) -> list[Move]:
    """`held` has the unfinished samples by worker and group. Those that hold most keep theirs, which moves the fewest.

    At least one worker is freed, whatever the latency, unless the rest lack the memory.
    """
    loads = {worker: sum(groups.values()) for worker, groups in held.items() if groups}
    ranked = sorted(loads, key=lambda worker: (-loads[worker], worker))
    fewest = min(math.ceil(sum(loads.values()) / limits.latency), len(ranked) - 1)
    for count in range(max(fewest, 1), len(ranked)):
        lightest = sorted((loads[worker], worker) for worker in ranked[:count])
        moves: dict[int, dict[int, int]] = {source: {} for source in ranked[count:]}
        leaving = [(samples, group, source) for source in moves for group, samples in held[source].items()]
        for samples, group, source in sorted(leaving, reverse=True):
            load, keeper = lightest[0]
            if load + samples > limits.memory:
                break
            heapq.heapreplace(lightest, (load + samples, keeper))
            moves[source][group] = keeper
        else:
            return [Move(source, destinations) for source, destinations in moves.items()]
    return []


def transfer_of(parts: Sequence[Part], costs: Costs) -> Work:
    return Work(1, one_pass(parts).units * costs.cache_token_bytes)


def mechanism_for(parts: Sequence[Part], spec: JobSpec, costs: Costs) -> Mechanism:
    """`parts` have the tokens that the samples have so far."""
    sending = costs.seconds(Activity.CACHE, transfer_of(parts, costs))
    is_quicker = sending < costs.seconds(Activity.PREFILL, one_pass(parts))
    return spec.fusion.migration.mechanism or ("kvCache" if is_quicker else "tokens")
