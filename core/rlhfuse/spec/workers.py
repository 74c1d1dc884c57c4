"""`spec.workers` and `spec.fusion`: where and when work happens. Neither changes what is learned."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rlhfuse.spec.pods import Pods
from rlhfuse.spec.section import Contradiction, Count, Natural, Seconds, Section, Share

MAX_REPLICAS = 1024
MAX_DEVICES_PER_REPLICA = 16
Ranks = Annotated[Count, Field(le=MAX_REPLICAS)]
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
    engine: Literal["torch", "vllm"] | None = None
    """The engine that samples. Default: `vllm` where it is installed and each worker has a GPU of its own."""
    tensor_parallel: Annotated[Count, Field(le=MAX_DEVICES_PER_REPLICA)] = 1
    """Devices of each dedicated worker, which share the actor's matrices (`vllm`)."""
    max_batch_size: Count = 256
    """Most samples that a worker decodes at once, in whole groups. Free memory may lower it."""

    @model_validator(mode="after")
    def _check_tensor_parallel(self) -> Self:
        if self.tensor_parallel > 1 and not (self.replicas and self.engine == "vllm"):
            raise Contradiction("tensorParallel", "needs dedicated replicas with engine: vllm")
        return self


class RewardWorkers(DedicatedWorkers):
    replicas: DedicatedReplicas = 0
    """Dedicated workers for rewards, the reference and the critic's values. At 0 the trainer's workers score."""


class Split(NamedTuple):
    """How one copy of a model is spread over ranks."""

    stages: int = 1
    tensor: int = 1

    @property
    def ranks(self) -> int:
        return self.stages * self.tensor


class CriticSplit(Section):
    pipeline_parallel: Ranks | None = None
    """The critic's pipeline stages. Default: the actor's."""
    tensor_parallel: Ranks | None = None
    """Ranks that share each of the critic's matrices. Default: the actor's."""


class TrainerWorkers(Pods):
    replicas: Ranks = 1
    """Trainer workers. Their ranks, divided by a model's pipeline and tensor parallelism, are its copies."""
    devices_per_replica: Annotated[Count, Field(le=MAX_DEVICES_PER_REPLICA)] = 1
    """Ranks of each worker, a process and a device each. On Kubernetes they share a pod."""
    backend: Literal["torch", "megatron"] | None = None
    """The back end that trains. Default: `megatron` with tensor parallelism, else `torch`."""
    pipeline_parallel: Ranks = 1
    """Pipeline stages of a model."""
    tensor_parallel: Ranks = 1
    """Ranks that share each matrix (`megatron`)."""
    critic: CriticSplit | None = None
    """`ppo` only: the critic's own parallelism, on the same ranks."""
    fully_sharded: bool | None = None
    """Shard each layer over all ranks by FSDP2 (`torch`, no pipeline). Default: only where whole copies do not fit."""

    @property
    def ranks(self) -> int:
        return self.replicas * self.devices_per_replica

    @property
    def actor_split(self) -> Split:
        return Split(self.pipeline_parallel, self.tensor_parallel)

    @property
    def critic_split(self) -> Split:
        own = self.critic or CriticSplit()
        return Split(own.pipeline_parallel or self.pipeline_parallel, own.tensor_parallel or self.tensor_parallel)

    def split_of(self, model: str) -> Split:
        return self.actor_split if model == "actor" else self.critic_split

    @property
    def uses_megatron(self) -> bool:
        return self.backend == "megatron" or max(self.actor_split.tensor, self.critic_split.tensor) > 1

    @property
    def is_in_step(self) -> bool:
        """A gradient takes several ranks, so none can take one alone."""
        return max(self.actor_split.ranks, self.critic_split.ranks) > 1 or bool(self.fully_sharded)

    @property
    def shares_weights(self) -> bool:
        """It trains the very models that its workers score with, and that the torch engine samples from."""
        return not (self.is_in_step or self.uses_megatron)

    @property
    def has_process_group(self) -> bool:
        return self.ranks > 1 or not self.shares_weights

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.ranks > MAX_REPLICAS:
            raise Contradiction("devicesPerReplica", f"gives {self.ranks:,} ranks; the limit is {MAX_REPLICAS:,}")
        actor, critic = self.actor_split, self.critic_split
        for field, split in (("replicas", actor), ("critic", critic)):
            if self.ranks % split.ranks:
                raise Contradiction(
                    field,
                    f"the trainer has {self.ranks} rank(s), which is no multiple of "
                    f"pipelineParallel {split.stages} x tensorParallel {split.tensor}",
                )
        if actor.tensor % critic.tensor and critic.tensor % actor.tensor:
            raise Contradiction("critic.tensorParallel", "should divide the actor's, or be a multiple of it")
        if self.backend == "torch" and self.uses_megatron:
            raise Contradiction("backend", "only megatron has tensor parallelism")
        if self.fully_sharded and (self.uses_megatron or max(actor.ranks, critic.ranks) > 1):
            raise Contradiction("fullySharded", "is for the torch back end without pipeline stages")
        return self


class Workers(Section):
    generation: GenerationWorkers = GenerationWorkers()
    """The workers that sample completions."""
    reward: RewardWorkers = RewardWorkers()
    """The workers that score them."""
    trainer: TrainerWorkers = TrainerWorkers()
    """The workers that update the weights."""
    weight_sync: Literal["broadcast", "grpc"] | None = None
    """By torch.distributed or by gRPC. Default: the first, if all workers are trainers or have GPUs of their own."""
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
    """Pipelines follow a searched schedule, with split backward passes. `false`: actor, then critic, in 1F1B order."""
