"""Megatron-Core's GPTModel, with tensor, pipeline and data parallelism."""

from transformers import PreTrainedModel

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.stage import Stage
from rlhfuse_services.trainer.backend import Updater
from rlhfuse_services.trainer.megatron import distributed_optimizer
from rlhfuse_services.trainer.megatron.gpt_stage import GptStage
from rlhfuse_services.trainer.optimizers import Replicated
from rlhfuse_services.trainer.place import Place


def build_stage(skeleton: PreTrainedModel, layers: range, place: Place, spec: JobSpec) -> Stage:
    return GptStage(skeleton, layers, place)


def build_updater(stage: Stage, place: Place, spec: JobSpec) -> Updater:
    if place.grid.replicas > 1 and distributed_optimizer.runs_on(stage.device):
        return distributed_optimizer.Distributed(stage, place, spec.training)
    return Replicated(stage.weights, place, spec.training)
