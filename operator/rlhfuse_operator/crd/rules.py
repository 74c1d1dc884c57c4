"""The spec's cross-field validators in CEL, by section. A test holds the API server's verdicts against pydantic's."""

from rlhfuse.cluster.kubectl import Object
from rlhfuse.spec.algorithm import Grpo, Ppo, Reinforce, Rloo
from rlhfuse.spec.job import MAX_SAMPLES_PER_STEP, VLLM_TEMPERATURES, JobSpec
from rlhfuse.spec.pods import MAIN_CONTAINER, Container
from rlhfuse.spec.rewards import PythonReward
from rlhfuse.spec.workers import MAX_REPLICAS, GenerationWorkers, RewardWorkers, TrainerWorkers

_FREE_TO_CHANGE = (
    "suspend",
    "backoffLimit",
    "activeDeadlineSeconds",
    "startupDeadlineSeconds",
    "ttlSecondsAfterFinished",
)
_FREE_WHILE_SUSPENDED = ("workers", "fusion", "coordinator", "podTemplate", "hubToken", "files")
_SUSPEND_FIRST = "can change only while the job is Suspended. If it has failed, delete it and submit again to resume"


def rule(field: str, holds: str, message: str) -> Object:
    return {"rule": holds, "fieldPath": f".{field}", "message": message}


def _group_size() -> str:
    sizes = {kind.__name__.lower(): kind.model_fields["group_size"].default for kind in (Grpo, Ppo, Rloo, Reinforce)}
    return f"(has(self.algorithm.groupSize) ? self.algorithm.groupSize : {sizes}[self.algorithm.name])"


def _trainer_rules() -> list[Object]:
    ranks, stages, tensor = "self.replicas * self.devicesPerReplica", "self.pipelineParallel", "self.tensorParallel"
    critic_stages, critic_tensor = (
        f"(has(self.critic) && has(self.critic.{name}) ? self.critic.{name} : self.{name})"
        for name in ("pipelineParallel", "tensorParallel")
    )
    no_multiple = "the trainer's ranks are no multiple of pipelineParallel x tensorParallel"
    rules = [
        rule("devicesPerReplica", f"{ranks} <= {MAX_REPLICAS}", f"gives more than {MAX_REPLICAS:,} ranks"),
        rule("replicas", f"{ranks} % ({stages} * {tensor}) == 0", no_multiple),
        rule("critic", f"!has(self.critic) || {ranks} % ({critic_stages} * {critic_tensor}) == 0", no_multiple),
        rule(
            "critic.tensorParallel",
            f"{tensor} % {critic_tensor} == 0 || {critic_tensor} % {tensor} == 0",
            "should divide the actor's, or be a multiple of it",
        ),
        rule(
            "backend",
            f"!has(self.backend) || self.backend == 'megatron' || {tensor} * {critic_tensor} == 1",
            "only megatron has tensor parallelism",
        ),
        rule(
            "fullySharded",
            "!has(self.fullySharded) || !self.fullySharded || (!has(self.backend) || self.backend == 'torch') && "
            f"{stages} * {tensor} * {critic_stages} * {critic_tensor} == 1",
            "is for the torch back end without pipeline stages",
        ),
    ]
    # The API server also tries the rules on the section's default, `{}`, before its fields have theirs.
    return [each | {"rule": f"!has(self.replicas) || ({each['rule']})"} for each in rules]


_SAMPLES = f"self.training.promptsPerStep * {_group_size()}"
_IS_PPO = "self.algorithm.name == 'ppo'"
_IN_GROUPS = [rule("groupSize", "!has(self.groupSize) || self.groupSize >= 2", "should be 2 or more")]
_DEDICATED = [
    rule(
        "replicas",
        "self.replicas > 0 || !(has(self.resources) || has(self.podTemplate))",
        "is 0, so no pod would get this role's resources or podTemplate",
    )
]
_BY_SECTION = {
    Grpo: _IN_GROUPS,
    Rloo: _IN_GROUPS,
    GenerationWorkers: [
        *_DEDICATED,
        rule(
            "tensorParallel",
            "!has(self.tensorParallel) || self.tensorParallel == 1 || "
            "self.replicas > 0 && has(self.engine) && self.engine == 'vllm'",
            "needs dedicated replicas with engine: vllm",
        ),
    ],
    RewardWorkers: _DEDICATED,
    TrainerWorkers: _trainer_rules(),
    PythonReward: [
        rule(
            "function",
            r"!has(self.__function__) || self.__function__.matches(r'^.+:[\pL_][\pL\pN_]*$')",
            "should look like 'rewards.py:score'",
        )
    ],
    Container: [
        rule(
            "name",
            f"self.name == '{MAIN_CONTAINER}' || has(self.image)",
            f"should be '{MAIN_CONTAINER}', or the container needs an image of its own",
        )
    ],
    JobSpec: [
        rule("models.critic", f"!has(self.models.critic) || {_IS_PPO}", "only ppo has a critic"),
        rule(
            "training.criticLearningRate",
            f"!has(self.training.criticLearningRate) || {_IS_PPO}",
            "only ppo has a critic",
        ),
        rule("workers.trainer.critic", f"!has(self.workers.trainer.critic) || {_IS_PPO}", "only ppo has a critic"),
        rule(
            "models.reference",
            "!has(self.models.reference) || self.algorithm.klCoefficient > 0.0",
            "would not be used, as algorithm.klCoefficient is 0",
        ),
        rule(
            "training.promptsPerStep",
            f"{_SAMPLES} <= {MAX_SAMPLES_PER_STEP}",
            f"gives more than {MAX_SAMPLES_PER_STEP:,} samples a step",
        ),
        rule(
            "sampling.temperature",
            "!has(self.workers.generation.engine) || self.workers.generation.engine != 'vllm' || "
            "self.sampling.temperature >= {} && self.sampling.temperature <= {}".format(*VLLM_TEMPERATURES),
            "should be from {} to {} for the vllm engine".format(*VLLM_TEMPERATURES),
        ),
        rule("training.miniBatches", f"self.training.miniBatches <= {_SAMPLES}", "is more than the samples of a step"),
        rule(
            "training.promptsPerStep",
            f"self.algorithm.name != 'reinforce' || {_SAMPLES} >= 2",
            "the baseline needs 2 or more samples a step",
        ),
        rule(
            "algorithm.overlongPenalty.bufferTokens",
            "!has(self.algorithm.overlongPenalty) || "
            "self.algorithm.overlongPenalty.bufferTokens <= self.sampling.maxNewTokens",
            "is more than sampling.maxNewTokens",
        ),
    ],
}
RULES = {section.__name__: rules for section, rules in _BY_SECTION.items()}


def object_rules() -> list[Object]:
    """On the whole object, which alone sees the name and the status. A new field is fixed unless it is listed above."""
    rules = [{"rule": "size(self.metadata.name) <= 63", "message": "metadata.name should be 63 characters at most"}]
    suspended = "oldSelf.spec.suspend && has(oldSelf.status) && oldSelf.status.phase == 'Suspended'"
    for name in (str(field.alias) for field in JobSpec.model_fields.values()):
        new, old = f"self.spec.{name}", f"oldSelf.spec.{name}"
        same = f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"
        if name in _FREE_WHILE_SUSPENDED:
            rules.append(rule(f"spec.{name}", f"{same} || {suspended}", _SUSPEND_FIRST))
        elif name not in _FREE_TO_CHANGE:
            rules.append(rule(f"spec.{name}", same, "cannot change; give the changed job another name"))
    return rules
