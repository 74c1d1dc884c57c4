"""The RLHFJob manifest, and the rules that span its sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhfuse.spec.algorithm import Algorithm, DynamicSampling, Grpo, OverlongPenalty, Ppo, Reinforce
from rlhfuse.spec.cluster import ClusterFields
from rlhfuse.spec.pods import Pods
from rlhfuse.spec.rewards import ModelReward, PythonReward, Reward
from rlhfuse.spec.section import Contradiction, Count, Section, Text
from rlhfuse.spec.training import Sampling, Training
from rlhfuse.spec.workers import Fusion, Workers

MAX_SAMPLES_PER_STEP = 1 << 20
VLLM_TEMPERATURES = (0.01, 2.0)
HUB_SCHEME = "hf://"


class Model(Section):
    path: Text
    """Hub name or folder."""


class Models(Section):
    actor: Model
    """The model that is trained."""
    reference: Model | None = None
    """The model that the KL is measured to. Default: the actor's starting weights."""
    critic: Model | None = None
    """`ppo` only: a language model, or a reward model with one output. Default: the actor's backbone, a new head."""


class Data(Section):
    path: Text
    """A JSON Lines file with one prompt a row: a path, or `hf://datasets/ORG/NAME/FILE`."""
    prompt_column: Text = "prompt"
    """The column that holds the prompt, as text or as chat messages."""
    shuffle: bool = True
    """Take the rows in a fresh seeded order on each pass."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are skipped and counted. Default: the models' window less `maxNewTokens`."""


class JobSpec(ClusterFields):
    algorithm: Algorithm
    """How rewards become updates. `name` decides which other fields apply."""
    models: Models
    """The language models."""
    data: Data
    """The prompts."""
    rewards: Annotated[list[Reward], Field(min_length=1, max_length=64)]
    """A sample's reward is the weighted sum of these. `type` decides which other fields apply."""
    sampling: Sampling = Sampling()
    """How completions are drawn."""
    training: Training = Training()
    """Steps, batch sizes and the optimizer."""
    workers: Workers = Workers()
    """Processes on one machine, pods on Kubernetes. They never change what is learned."""
    fusion: Fusion = Fusion()
    """Which stages overlap. It never changes what is learned."""

    @property
    def reference(self) -> Model | None:
        """The reference that the job runs, if it runs one."""
        return (self.models.reference or self.models.actor) if self.algorithm.kl_coefficient else None

    @property
    def critic(self) -> Model | None:
        """The critic that the job runs, if it runs one."""
        return (self.models.critic or self.models.actor) if isinstance(self.algorithm, Ppo) else None

    @property
    def trained(self) -> dict[str, Model]:
        return {"actor": self.models.actor} | ({"critic": self.critic} if self.critic else {})

    def with_trainer(self, **changes: Any) -> Self:
        return self.with_workers(trainer=self.workers.trainer.model_copy(update=changes))

    def with_generation(self, **changes: Any) -> Self:
        return self.with_workers(generation=self.workers.generation.model_copy(update=changes))

    def with_workers(self, **changes: Any) -> Self:
        """The changes are not validated."""
        return self.model_copy(update={"workers": self.workers.model_copy(update=changes)})

    @property
    def uses_vllm(self) -> bool:
        return self.workers.generation.engine == "vllm"

    def path_field(self, role: str) -> str:
        """Where the manifest names a language model."""
        return f"spec.models.{role if getattr(self.models, role) else 'actor'}.path"

    @property
    def reward_models(self) -> dict[int, ModelReward]:
        """By their place in `rewards`."""
        return {index: reward for index, reward in enumerate(self.rewards) if isinstance(reward, ModelReward)}

    @property
    def reward_functions(self) -> dict[int, PythonReward]:
        return {index: reward for index, reward in enumerate(self.rewards) if isinstance(reward, PythonReward)}

    @property
    def kl_in_loss(self) -> float:
        """The other algorithms put the KL into the reward."""
        return self.algorithm.kl_coefficient if isinstance(self.algorithm, Grpo) else 0.0

    @property
    def can_migrate(self) -> bool:
        return self.fusion.inter_stage and (self.workers.generation.replicas or self.workers.trainer.ranks) > 1

    @property
    def takes_early_gradients(self) -> bool:
        """Only where a group's advantages, and whether it is in the first update, depend on no other group."""
        algorithm = self.algorithm
        has_own_baseline = isinstance(algorithm, Ppo) or algorithm.group_size > 1
        has_own_scale = isinstance(algorithm, Grpo) or not algorithm.normalize_advantages
        has_known_update = self.training.mini_batches == 1 or not self.dynamic_sampling
        is_exact = has_own_baseline and has_own_scale and has_known_update
        is_wanted = self.fusion.inter_stage and self.fusion.early_gradients
        return is_wanted and is_exact and not self.workers.trainer.is_in_step

    @property
    def dynamic_sampling(self) -> DynamicSampling | None:
        return self.algorithm.dynamic_sampling if isinstance(self.algorithm, Grpo) else None

    @property
    def overlong_penalty(self) -> OverlongPenalty | None:
        return self.algorithm.overlong_penalty if isinstance(self.algorithm, Grpo) else None

    @property
    def sampling_rounds(self) -> int:
        """The most that one step may take."""
        return self.dynamic_sampling.max_rounds if self.dynamic_sampling else 1

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        only_ppo = f"only ppo has a critic, and the algorithm is {self.algorithm.name}"
        if self.models.critic and not self.critic:
            raise Contradiction("models.critic", only_ppo)
        if self.training.critic_learning_rate is not None and not self.critic:
            raise Contradiction("training.criticLearningRate", only_ppo)
        if self.workers.trainer.critic and not self.critic:
            raise Contradiction("workers.trainer.critic", only_ppo)
        if self.models.reference and not self.reference:
            raise Contradiction("models.reference", "would not be used, as algorithm.klCoefficient is 0")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        algorithm, training = self.algorithm, self.training
        samples = training.prompts_per_step * algorithm.group_size
        if samples > MAX_SAMPLES_PER_STEP:
            raise Contradiction(
                "training.promptsPerStep", f"gives {samples:,} samples a step; the limit is {MAX_SAMPLES_PER_STEP:,}"
            )
        if training.mini_batches > samples:
            raise Contradiction("training.miniBatches", f"is more than the {samples} samples of a step")
        low, high = VLLM_TEMPERATURES
        if self.uses_vllm and not low <= self.sampling.temperature <= high:
            raise Contradiction("sampling.temperature", f"should be from {low} to {high} for the vllm engine")
        if isinstance(algorithm, Reinforce) and samples < 2:
            raise Contradiction("training.promptsPerStep", "the baseline needs 2 or more samples a step")
        if self.overlong_penalty and self.overlong_penalty.buffer_tokens > self.sampling.max_new_tokens:
            raise Contradiction("algorithm.overlongPenalty.bufferTokens", "is more than sampling.maxNewTokens")
        return self


class Metadata(Section):
    name: str
    """Names the job and its default output folder: up to 63 lower-case letters, digits, `-` and `.`."""
    namespace: str | None = None
    """Kubernetes metadata; a local run ignores it."""
    labels: dict[str, str] | None = None
    """Kubernetes metadata; a local run ignores it."""
    annotations: dict[str, str] | None = None
    """Kubernetes metadata; a local run ignores it."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", name):
            raise ValueError("should be up to 63 lower-case letters, digits, '-' and '.', as Kubernetes requires")
        return name


class RLHFJob(Section):
    api_version: Literal["rlhfuse.io/v1alpha1"]
    kind: Literal["RLHFJob"]
    metadata: Metadata
    spec: JobSpec
    """What to train, on what, and with which workers."""

    def without_cluster_fields(self) -> Self:
        """What training reads and a run's folder records. A pod template may hold a secret."""
        of_roles = {role: set(Pods.model_fields) for role in ("generation", "reward", "trainer")}
        unwanted: Any = {"spec": dict.fromkeys(ClusterFields.model_fields, True) | {"workers": of_roles}}
        return self.model_validate(self.model_dump(exclude=unwanted, exclude_unset=True))
