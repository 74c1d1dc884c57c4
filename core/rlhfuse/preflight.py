"""The checks of a job that need neither torch nor a model's weights."""

from collections.abc import Sequence

from rlhfuse.data.rows import Row, column_names
from rlhfuse.errors import UserError
from rlhfuse.model_config import check_language_model, has_chat_template, read_config, reward_output
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.splits import check_splits
from rlhfuse.planning.vllm_support import obstacle
from rlhfuse.reward_function import RewardFunction
from rlhfuse.spec.job import JobSpec


def longest_prompt(spec: JobSpec, window: int) -> int:
    room = window - spec.sampling.max_new_tokens
    if room < 1:
        raise UserError(f"spec.sampling.maxNewTokens: leaves no room for a prompt in the models' window of {window}")
    return min(room, spec.data.max_prompt_tokens or room)


def check_models(spec: JobSpec, rows: Sequence[Row]) -> JobSizes:
    configs = {}
    for role, model in spec.models:
        if model:
            field = f"spec.models.{role}.path"
            config = configs[model.path] = read_config(model.path, field)
            check_language_model(config, model.path, field)
            if window := config.get("n_positions") or config.get("max_position_embeddings"):
                longest_prompt(spec, window)
    chat = next((row for row in rows if not isinstance(row.prompt, str)), None)
    if chat and not has_chat_template(spec.models.actor.path):
        raise UserError(
            f"{spec.data.path}, line {chat.line}: the prompt is a list of messages, "
            f"and {spec.models.actor.path} has no chat template; give prompts as text, or use a chat model"
        )
    for index, reward in spec.reward_models.items():
        field = f"spec.rewards[{index}]"
        configs[reward.path] = read_config(reward.path, f"{field}.path")
        reward_output(configs[reward.path], reward, field)
    check_splits(spec, sizes := JobSizes.of(spec, configs))
    if spec.uses_vllm and (reason := obstacle(configs[spec.models.actor.path])):
        raise UserError(f"spec.workers.generation.engine: vllm cannot run {spec.models.actor.path}: {reason}")
    return sizes


def check_reward_functions(spec: JobSpec, rows: Sequence[Row]) -> None:
    """Imports the user's code. A run leaves this to its reward workers."""
    for index, reward in spec.reward_functions.items():
        RewardFunction(reward, f"spec.rewards[{index}]", column_names(rows))
