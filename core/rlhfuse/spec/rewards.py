"""`spec.rewards`: one section per kind of reward, told apart by `type`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Literal

from pydantic import Field, field_validator

from rlhfuse.spec.section import Number, Seconds, Section, Text


class WeightedReward(Section):
    name: Text | None = None
    """Its name in metrics and samples. Default: the model's or the function's name."""
    weight: Number = 1.0
    """Its factor in the sum."""


class ModelReward(WeightedReward):
    type: Literal["model"]
    """A Hugging Face sequence classifier or reward model."""
    path: Text
    """Hub name or folder."""
    label: Text | None = None
    """The reward is this label's probability. Leave it out for a model with one output."""
    input: Literal["conversation", "completion"] = "conversation"
    """What the model reads: prompt and completion, or the completion alone."""

    @property
    def default_name(self) -> str:
        return PurePath(self.path).name


class PythonReward(WeightedReward):
    type: Literal["python"]
    """A function with TRL's or verl's signature."""
    function: Text
    """`file.py:name`, or `package.module:name`."""
    timeout_seconds: Seconds = 300
    """Limit on one call. A sample that exceeds it when scored alone has failed."""

    @field_validator("function")
    @classmethod
    def _check_form(cls, function: str) -> str:
        source, _, name = function.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError("should look like 'rewards.py:score'")
        return function

    @property
    def source(self) -> str:
        return self.function.rpartition(":")[0]

    @property
    def default_name(self) -> str:
        return self.function.rpartition(":")[2]


Reward = Annotated[ModelReward | PythonReward, Field(discriminator="type")]


def reward_names(rewards: Sequence[Reward]) -> list[str]:
    """A distinct name for each reward: those that would share one get their index appended."""
    names = [reward.name or reward.default_name for reward in rewards]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}[{index}]" for index, name in enumerate(names)]
