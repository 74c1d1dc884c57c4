"""Which ways of splitting a model its shape allows."""

from rlhfuse.errors import UserError
from rlhfuse.planning.sizes import Config, JobSizes, ModelSize
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import TrainerWorkers

MEGATRON_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def check_splits(spec: JobSpec, sizes: JobSizes) -> None:
    tensor, heads = spec.workers.generation.tensor_parallel, sizes.actor.size.cache_heads
    if heads % tensor:
        raise UserError(f"spec.workers.generation.tensorParallel: should divide the actor's {heads} key-value heads")
    for role, model in spec.trained.items():
        _check_split(spec.workers.trainer, role, sizes.configs[model.path], model.path)


def _check_split(trainer: TrainerWorkers, role: str, config: Config, path: str) -> None:
    split, size = trainer.split_of(role), ModelSize.of(config)
    section = "spec.workers.trainer" + ".critic" * (role == "critic")
    if split.stages > size.layers:
        raise UserError(
            f"{section}.pipelineParallel: {path} has {size.layers} layers, too few for {split.stages} stages"
        )
    if not trainer.uses_megatron:
        return
    field = "spec.workers.trainer." + ("backend" if trainer.backend else "tensorParallel")
    if (family := config.get("model_type")) not in MEGATRON_FAMILIES:
        raise UserError(f"{field}: {path} is a '{family}' model; megatron trains {', '.join(MEGATRON_FAMILIES)}")
    if config.get("attention_bias") or config.get("mlp_bias") or config.get("hidden_act", "silu") != "silu":
        raise UserError(f"{field}: megatron cannot train {path}, which sets attention_bias, mlp_bias or hidden_act")
    if size.cache_heads % split.tensor or size.mlp // 3 % split.tensor:
        raise UserError(
            f"{section}.tensorParallel: {split.tensor} should divide the {size.cache_heads} key-value heads "
            f"and the MLP width {size.mlp // 3} of {path}"
        )
