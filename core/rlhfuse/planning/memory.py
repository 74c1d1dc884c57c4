"""What a worker holds on its device, by its roles."""

from collections.abc import Collection
from typing import NamedTuple

from rlhfuse.planning.costs import MASTER_WEIGHT_BYTES, Hardware
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.topology import Role, runs_scoring_models
from rlhfuse.spec.job import JobSpec

CACHE_SHARE_OF_FREE_MEMORY = 0.5
_RUNTIME_BYTES = 0.7e9  # torch itself, and a chunk of logits
_SAVED_PER_HIDDEN = 8  # for the backward pass, per layer and token, beside two of the MLP's three widths


def default_token_budget(is_gpu: bool) -> int:
    return 4096 if is_gpu else 512


class Footprint(NamedTuple):
    peak: float
    cache_room: float


def footprint(spec: JobSpec, sizes: JobSizes, hardware: Hardware, roles: Collection[Role], cached: float) -> Footprint:
    """`cached` is the tokens that its share of a step would put in the KV cache."""
    trains, generates, scores = Role.TRAINER in roles, Role.GENERATION in roles, runs_scoring_models(roles, spec)
    held = [sizes.actor] * (trains or generates) + sizes.critic * (trains or scores)
    weights = MASTER_WEIGHT_BYTES * sum(network.parameters for network in held)
    narrowed = sum(n.parameters - n.size.embeddings for n in sizes.frozen if n.has_logits)  # the reference's matrices
    frozen = MASTER_WEIGHT_BYTES * sum(network.parameters for network in sizes.frozen)
    frozen = scores * (frozen - narrowed * (MASTER_WEIGHT_BYTES - hardware.element_bytes))
    moments = 2 * weights * (trains and spec.training.optimizer == "adamw")
    resident = _RUNTIME_BYTES + weights + moments + (0 if hardware.is_gpu else frozen)

    budget = spec.training.micro_batch_tokens or default_token_budget(hardware.is_gpu)
    tokens = max(budget, spec.sampling.max_new_tokens) + budget / 2  # a pack, and its prompts
    saved = max(n.size.layers * (_SAVED_PER_HIDDEN * n.size.hidden + 2 * n.size.mlp / 3) for n in sizes.trained)
    training = trains * (weights + tokens * saved * hardware.element_bytes)
    scoring = frozen + trains * weights if hardware.is_gpu else 0  # early gradients may be there already
    decoding_copy = sizes.actor.multiplied * hardware.element_bytes
    room = max(0, hardware.memory - resident - decoding_copy) * CACHE_SHARE_OF_FREE_MEMORY
    cache = min(room, cached * sizes.actor.size.cache_elements_per_token * hardware.element_bytes)
    return Footprint(resident + max(training, scoring, generates * (decoding_copy + cache)), room)
