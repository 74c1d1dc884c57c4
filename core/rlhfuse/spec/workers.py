"""`spec.workers` and `spec.fusion`: where and when work happens. Neither changes what is learned."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhfuse.spec.pods import Pods
from rlhfuse.spec.section import Contradiction, Count, Natural, Seconds, Section, Share

MAX_REPLICAS = 1024
Mechanism = Literal["kvCache", "tokens"]
DedicatedReplicas = Annotated[Natural, Field(le=MAX_REPLICAS)]


class DedicatedWorkers(Pods):
    replicas: DedicatedReplicas = 0

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if not self.replicas and (self.resources or self.pod_template):
            raise Contradiction("replicas", "is 0, so no pod would get this role's resources or podTemplate")
        return self


class GenerationWorkers(DedicatedWorkers):
    replicas: DedicatedReplicas = 0
    """Dedicated generation workers. At 0 the trainer's workers generate."""
    engine: Literal["torch"] = "torch"
    """The engine that samples."""
    max_batch_size: Count = 256
    """Most samples that a worker decodes at once, in whole groups. Free memory may lower it."""


class RewardWorkers(DedicatedWorkers):
    replicas: DedicatedReplicas = 0
    """Dedicated workers for rewards, the reference and the critic's values. At 0 the trainer's workers score."""


class TrainerWorkers(Pods):
    replicas: Annotated[Count, Field(le=MAX_REPLICAS)] = 1
    """Data-parallel trainers, each with a whole copy of the trained models."""
    backend: Literal["torch"] = "torch"
    """The back end that trains."""
    pipeline_parallel: Literal[1] = 1
    """Pipeline stages of a model."""
    tensor_parallel: Literal[1] = 1
    """Ranks that share each matrix."""


class Workers(Section):
    generation: GenerationWorkers = GenerationWorkers()
    """The workers that sample completions."""
    reward: RewardWorkers = RewardWorkers()
    """The workers that score them."""
    trainer: TrainerWorkers = TrainerWorkers()
    """The workers that update the weights."""
    health_deadline_seconds: Seconds = 60
    """A worker that answers no health check for this long has failed."""
    call_deadline_seconds: Seconds = 21_600
    """Longest that a worker may take over one stage of a step, or over loading its models."""


class Migration(Section):
    ratio: Share | None = None
    """Gather the unfinished samples once they are fewer than this share; 0 is never. Default: chosen by simulation."""
    mechanism: Mechanism | None = None
    """Move a sample with its cache, or as tokens to be prefilled again. Default: whichever measures quicker."""


class Fusion(Section):
    inter_stage: bool = True
    """Free workers score and train while others still decode. `false`: a barrier after each stage, and no migration."""
    migration: Migration = Migration()
    """How the long tail is gathered on few generation workers, to free the others."""
    shared_scoring: bool = True
    """Dedicated generation workers also load the reference, the critic and reward models, and score once drained."""
    early_gradients: bool = True
    """Trainers take the gradient of scored groups without waiting for the rest, wherever that is exact."""
    intra_stage: bool = True
    """Interleave the actor's and the critic's pipelines. With one pipeline stage there is nothing to interleave."""
