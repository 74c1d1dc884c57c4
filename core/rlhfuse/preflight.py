"""The checks of a job that need neither torch nor a model's weights."""

from collections.abc import Sequence

from rlhfuse.data.rows import Row
from rlhfuse.model_config import check_language_model, read_config, reward_output
from rlhfuse.reward_function import RewardFunction
from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.rewards import ModelReward, PythonReward


def check_models(spec: JobSpec) -> None:
    for role, model in spec.models:
        if model:
            field = f"spec.models.{role}.path"
            check_language_model(read_config(model.path, field), model.path, field)
    for index, reward in enumerate(spec.rewards):
        if isinstance(reward, ModelReward):
            field = f"spec.rewards[{index}]"
            reward_output(read_config(reward.path, f"{field}.path"), reward, field)


def check_reward_functions(spec: JobSpec, rows: Sequence[Row]) -> None:
    """Imports the user's code. A run leaves this to its reward workers."""
    for index, reward in enumerate(spec.rewards):
        if isinstance(reward, PythonReward):
            RewardFunction(reward, f"spec.rewards[{index}]", rows[0].columns)
