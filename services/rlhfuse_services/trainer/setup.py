"""Picks the back end, and builds a rank's part of a trained model with it."""

from rlhfuse.errors import UserError
from rlhfuse.planning.grid import grids
from rlhfuse.planning.sizes import ModelSize, Network
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.models import Critic, Policy, TokenModel
from rlhfuse_services.modeling.skeleton import build_skeleton, read_weights, tied_as_stored
from rlhfuse_services.trainer import torch_backend
from rlhfuse_services.trainer.backend import Backend
from rlhfuse_services.trainer.learner import Learner
from rlhfuse_services.trainer.place import Place
from rlhfuse_services.trainer.ranks import Ranks
from rlhfuse_services.weights.versioned import Versioned


def build_learner(spec: JobSpec, role: str, ranks: Ranks, weights: Versioned[TokenModel] | None) -> Learner:
    backend, place = _backend(spec), Place(ranks, grids(spec)[role], has_groups=spec.workers.trainer.has_process_group)
    if not weights:
        skeleton = tied_as_stored(build_skeleton(spec, role), spec)
        network = Network(ModelSize.of(skeleton.config.to_dict()), has_logits=role == "actor")
        stage = backend.build_stage(
            skeleton, network.stage_layers(place.grid.stages)[place.position.stage], place, spec
        )
        read_weights(stage.weights, skeleton, spec, role)
        weights = Versioned(role, Policy(stage, spec.sampling) if role == "actor" else Critic(stage))
    return Learner(weights, backend.build_updater(weights.model.stage, place, spec), place, spec.training)


def _backend(spec: JobSpec) -> Backend:
    if not spec.workers.trainer.uses_megatron:
        return torch_backend
    try:
        from rlhfuse_services.trainer.megatron import backend
    except ImportError as error:
        raise UserError(
            f"spec.workers.trainer: megatron needs rlhfuse's [megatron] extra, on Python 3.12 or later ({error})"
        ) from None
    return backend
