"""How long work takes: estimated from a device's stated figures, then corrected by what workers have measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rlhfuse.planning.sizes import JobSizes, Network
from rlhfuse.planning.work import Activity, Phase, Span, Work

MASTER_WEIGHT_BYTES = 4
_SHARE_OF_PEAK_ARITHMETIC, _SHARE_OF_PEAK_BANDWIDTH = 0.5, 0.7
_CALL_SECONDS = 1e-3
_GRPC_BYTES_PER_SECOND = 2e9  # one stream is bound by a core, however quick the link
_ADAM_PASSES = 10  # over arrays of the weights' size: reading and writing weights, gradients and two moments
_PULL_TOWARD_ESTIMATE = 0.01


class Hardware(NamedTuple):
    """Of one worker, per second where it is a rate."""

    operations: float
    memory_rate: float
    link_rate: float
    memory: float
    element_bytes: int = 2
    is_gpu: bool = True
    overlaps_functions: bool = False
    """A reward function is async, so a call need not wait for the one before it."""

    @classmethod
    def typical(cls, memory: float, element_bytes: int, is_gpu: bool, overlaps_functions: bool) -> "Hardware":
        """Until the rates are measured. They are high, so that no task is expected to take longer than it does."""
        rates = (1e15, 3e12) if is_gpu else (1e12, 1e11)
        return cls(*rates, _GRPC_BYTES_PER_SECOND, memory, element_bytes, is_gpu, overlaps_functions)


class Rate(NamedTuple):
    per_call: float
    per_unit: float
    per_attended: float = 0.0

    def seconds(self, work: Work) -> float:
        return self.per_call * work.calls + self.per_unit * work.units + self.per_attended * work.attended

    def fitted(self, spans: Sequence[Span]) -> Self:
        """Least squares that keeps these proportions wherever the spans are too alike to tell the terms apart."""
        terms, seconds = np.array([span.work for span in spans]) * self, np.array([span.seconds for span in spans])
        scale = seconds.sum() / terms.sum()
        weights = 1 / np.sqrt(np.maximum(seconds, 1e-9) * seconds.sum())
        rows = np.vstack([terms * scale * weights[:, None], _PULL_TOWARD_ESTIMATE * np.eye(3)])
        factors = np.linalg.lstsq(rows, [*seconds * weights, *[_PULL_TOWARD_ESTIMATE] * 3])[0].clip(0.05)
        return type(self)(*(factors * self * seconds.sum() / (terms @ factors).sum()).tolist())


@dataclass(frozen=True)
class Costs:
    rates: Mapping[Activity, Rate]
    cache_token_bytes: int
    cache_tokens: int
    """How many a generation worker has room for."""
    weight_bytes: int
    sizes: JobSizes
    hardware: Hardware
    includes_collectives: bool = False
    """Tasks were measured in the layout that is planned, with what their ranks sum and gather."""

    @classmethod
    def estimated(cls, sizes: JobSizes, hardware: Hardware, cache_bytes: float, generation_devices: int = 1) -> Self:
        arithmetic = hardware.operations * _SHARE_OF_PEAK_ARITHMETIC
        bandwidth = hardware.memory_rate * _SHARE_OF_PEAK_BANDWIDTH

        def passes(count: int, *networks: Network) -> Rate:
            multiplied = count * sum(network.multiplied for network in networks)
            widths = count * sum(network.size.layers * network.size.query_width for network in networks)
            reading_weights = multiplied * hardware.element_bytes / bandwidth
            return Rate(_CALL_SECONDS + reading_weights, 2 * multiplied / arithmetic, 4 * widths / arithmetic)

        token_bytes = sizes.actor.size.cache_elements_per_token * hardware.element_bytes
        stream = Rate(_CALL_SECONDS, 1 / min(hardware.link_rate, _GRPC_BYTES_PER_SECOND))
        rates = {
            Activity.PREFILL: passes(1, replace(sizes.actor, has_logits=False)),
            Activity.DECODE: passes(1, sizes.actor)._replace(per_attended=token_bytes / bandwidth),
            Activity.SCORE: passes(1, *sizes.scoring),
            Activity.GRADIENT: passes(3, *sizes.trained.values()),
            Activity.REDUCE: Rate(_CALL_SECONDS, 2 / hardware.link_rate),
            Activity.OPTIMIZE: Rate(_CALL_SECONDS, _ADAM_PASSES / bandwidth),
            Activity.WEIGHTS: stream,
            Activity.CACHE: stream,
            Activity.FUNCTIONS: Rate(_CALL_SECONDS, _CALL_SECONDS / 10),
        }
        for activity in (Activity.PREFILL, Activity.DECODE):
            per_call, *others = rates[activity]
            reading_weights = (per_call - _CALL_SECONDS) / generation_devices
            rates[activity] = Rate(_CALL_SECONDS + reading_weights, *(term / generation_devices for term in others))
        for model, network in sizes.trained.items():
            once, twice = (passes(count, replace(network, has_logits=False)) for count in (1, 2))
            head = network.size.embeddings if network.has_logits else network.size.hidden
            rates |= {
                Phase.FORWARD.of(model): once,
                Phase.LOSS.of(model): Rate(_CALL_SECONDS, 6 * head / arithmetic),
                Phase.BACKWARD.of(model): twice,
                Phase.INPUT_GRADIENT.of(model): once._replace(per_attended=twice.per_attended),
                Phase.WEIGHT_GRADIENT.of(model): once._replace(per_attended=0),
            }
        weight_bytes = MASTER_WEIGHT_BYTES * sum(network.parameters for network in sizes.trained.values())
        return cls(rates, token_bytes, int(cache_bytes // token_bytes), weight_bytes, sizes, hardware)

    def fitted(self, spans: Iterable[Span], otherwise: "Costs | None" = None) -> Self:
        """An activity with no spans keeps its rate, but all transfers slow down together, as do all gradients."""
        by_activity: dict[Activity, list[Span]] = {}
        for span in spans:
            by_activity.setdefault(span.activity, []).append(span)
        rates = {activity: self.rates[activity].fitted(own) for activity, own in by_activity.items()}
        transfers = (Activity.WEIGHTS, Activity.CACHE, Activity.REDUCE)
        if known := next((activity for activity in transfers if activity in rates), None):
            slowdown = max(1, rates[known].per_unit / self.rates[known].per_unit)
            rates = {a: self.rates[a]._replace(per_unit=self.rates[a].per_unit * slowdown) for a in transfers} | rates
        gradients = [Activity.GRADIENT, *(phase.of(model) for model in self.sizes.trained for phase in Phase)]
        if measured := [span for activity in gradients for span in by_activity.get(activity, ())]:
            slowdown = sum(s.seconds for s in measured) / sum(self.seconds(s.activity, s.work) for s in measured)
            rates = {a: Rate(*(slowdown * term for term in self.rates[a])) for a in gradients} | rates
        return replace(self, rates={**(otherwise or self).rates, **rates})

    def seconds(self, activity: Activity, work: Work) -> float:
        return self.rates[activity].seconds(work)
