"""What a worker holds on its device, by its roles."""

from collections.abc import Collection
from typing import NamedTuple

from rlhfuse.planning.costs import MASTER_WEIGHT_BYTES, Hardware
from rlhfuse.planning.grid import Grid, grids
from rlhfuse.planning.sizes import JobSizes, Network
from rlhfuse.planning.topology import Role, copies_to_refresh, plan_workers, runs_scoring_models
from rlhfuse.spec.job import JobSpec

CACHE_SHARE_OF_FREE_MEMORY = 0.5
_VLLM_CACHE_SHARE = 0.8
_RUNTIME_BYTES = 0.7e9  # torch itself, and a chunk of logits
_SAVED_PER_HIDDEN = 8  # for the backward pass, per layer and token, beside two of the MLP's three widths


def token_budget(requested: int | None, is_gpu: bool) -> int:
    return requested or (4096 if is_gpu else 512)


def cache_share(spec: JobSpec) -> float:
    """vLLM sleeps while its device has other work."""
    return _VLLM_CACHE_SHARE if spec.uses_vllm else CACHE_SHARE_OF_FREE_MEMORY


def saved_bytes_per_token(network: Network, hardware: Hardware) -> float:
    size = network.size
    return size.layers * (_SAVED_PER_HIDDEN * size.hidden + 2 * size.mlp / 3) * hardware.element_bytes


def optimizer_sharers(spec: JobSpec, grid: Grid, hardware: Hardware) -> int:
    return grid.replicas if grid.is_fully_sharded or (spec.workers.trainer.uses_megatron and hardware.is_gpu) else 1


class Footprint(NamedTuple):
    peak: float
    cache_room: float


class _Training(NamedTuple):
    """Of the rank that holds the most."""

    weights: float = 0
    moments: float = 0
    activations: float = 0


def footprint(spec: JobSpec, sizes: JobSizes, hardware: Hardware, roles: Collection[Role], cached: float) -> Footprint:
    """`cached` is the tokens that its share of a step would put in the KV cache."""
    trains, generates, scores = Role.TRAINER in roles, Role.GENERATION in roles, runs_scoring_models(roles, spec)
    own = _training(spec, sizes, hardware) if trains else _Training()
    copies = [
        sizes.trained[model] for model in copies_to_refresh(roles, spec) if model != "actor" or not spec.uses_vllm
    ]
    weights = own.weights + MASTER_WEIGHT_BYTES * sum(network.parameters for network in copies)
    narrowed = sum(n.parameters - n.size.embeddings for n in sizes.frozen if n.has_logits)  # the reference's matrices
    frozen = MASTER_WEIGHT_BYTES * sum(network.parameters for network in sizes.frozen)
    frozen = scores * (frozen - narrowed * (MASTER_WEIGHT_BYTES - hardware.element_bytes))
    resident = _RUNTIME_BYTES + weights + own.moments + (0 if hardware.is_gpu else frozen)

    training = own.weights + own.activations
    scoring = frozen + own.weights if hardware.is_gpu else 0  # early gradients may be there already
    devices = spec.workers.generation.tensor_parallel
    decoding_copy = (sizes.actor.parameters if spec.uses_vllm else sizes.actor.multiplied) * hardware.element_bytes
    room = max(0, devices * (hardware.memory - resident) - decoding_copy) * cache_share(spec)
    cache = min(room, cached * sizes.actor.size.cache_elements_per_token * hardware.element_bytes)
    return Footprint(resident + max(training, scoring, generates * (decoding_copy + cache) / devices), room)


def trainer_peak(spec: JobSpec, sizes: JobSizes, hardware: Hardware) -> float:
    """The least that a trainer needs: with no KV cache, and its pipelines run one after the other."""
    return footprint(spec, sizes, hardware, plan_workers(spec.workers)[0].roles, cached=0).peak


def sharded_if_needed(spec: JobSpec, sizes: JobSizes, hardware: Hardware) -> JobSpec:
    trainer = spec.workers.trainer
    if trainer.fully_sharded is not None or not trainer.shares_weights or trainer.ranks == 1:
        return spec
    sharded = spec.with_trainer(fully_sharded=True)
    whole_peak, sharded_peak = (trainer_peak(each, sizes, hardware) for each in (spec, sharded))
    return sharded if whole_peak > max(hardware.memory, sharded_peak) else spec


def _training(spec: JobSpec, sizes: JobSizes, hardware: Hardware) -> _Training:
    budget = token_budget(spec.training.micro_batch_tokens, hardware.is_gpu)
    tokens = max(budget, spec.sampling.max_new_tokens) + budget / 2  # a pack, and its prompts
    weights = moments = activations = 0.0
    for model, grid in grids(spec).items():
        network = sizes.trained[model]
        held, sharers = (
            max(network.stage_parameters(grid.stages)) / grid.tensor,
            optimizer_sharers(spec, grid, hardware),
        )
        if grid.is_fully_sharded:  # embeddings stay whole, and a layer is gathered for its turn
            body = network.size.body
            held, sharers = held - body + body / sharers + body / network.size.layers, 1
        weights += MASTER_WEIGHT_BYTES * held
        moments += 2 * MASTER_WEIGHT_BYTES * held / sharers * (spec.training.optimizer == "adamw")
        # In 1F1B order the first of n stages holds n micro-batches, each for about an nth of the layers.
        activations = max(activations, tokens * saved_bytes_per_token(network, hardware) / grid.tensor)
    return _Training(weights, moments, activations)
