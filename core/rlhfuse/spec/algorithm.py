"""`spec.algorithm`: one section per algorithm, told apart by `name`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlhfuse.spec.section import Contradiction, Count, NonNegative, Number, Positive, Section, Share


class PolicyGradient(Section):
    group_size: Count = 1
    """Completions sampled for each prompt."""
    kl_coefficient: NonNegative = 0.04
    """Weight of the KL to the reference. At 0 no reference is loaded."""
    normalize_advantages: bool = True
    """Divide advantages by their standard deviation: the group's for `grpo`, the step's for the others."""
    clip_range: Positive = 0.2
    """The importance ratio is clipped to 1 ± this."""
    clip_range_high: Positive | None = None
    """A separate upper range (DAPO uses 0.28). Default: `clipRange`."""
    importance_sampling: bool | None = None
    """Weigh each token by its probability in the trainer over that in the sampler. Default: with vLLM or bfloat16."""
    importance_cap: Annotated[Number, Field(ge=1)] = 2.0
    """The most that such a weight can be."""
    loss_aggregation: Literal["token", "sequence", "constant"] = "token"
    """The mean over tokens; the mean of each sample's mean; or the sum divided by samples x `maxNewTokens`."""
    mask_truncated: bool = False
    """Keep samples that hit `maxNewTokens` out of the loss (DAPO). They still count in the baseline."""


class GroupRelative(PolicyGradient):
    @model_validator(mode="after")
    def _check_group(self) -> Self:
        if self.group_size < 2:
            raise Contradiction("groupSize", "should be 2 or more: alone in its group, a sample has advantage 0")
        return self


class OverlongPenalty(Section):
    buffer_tokens: Count
    """The penalty grows linearly over this many tokens before `maxNewTokens`."""
    factor: Positive = 1.0
    """The penalty at `maxNewTokens`."""


class DynamicSampling(Section):
    max_rounds: Count = 4
    """Most rounds of sampling in a step. After them the step trains on the untied groups that it has."""


class Grpo(GroupRelative):
    name: Literal["grpo"]
    """Advantages relative to the group; the KL is a term of the loss."""
    group_size: Count = 8
    """Completions sampled for each prompt."""
    overlong_penalty: OverlongPenalty | None = None
    """Subtract a penalty from the reward of samples that come near the length limit (DAPO)."""
    dynamic_sampling: DynamicSampling | None = None
    """Replace groups whose rewards are all equal with groups of fresh prompts (DAPO)."""


class Rloo(GroupRelative):
    name: Literal["rloo"]
    """The baseline is the mean of the group's other samples; the KL is part of the reward."""
    group_size: Count = 4
    """Completions sampled for each prompt."""
    normalize_advantages: bool = False
    """Divide advantages by their standard deviation over the step."""


class Reinforce(PolicyGradient):
    name: Literal["reinforce"]
    """The baseline is the group's mean, or the step's when `groupSize` is 1; the KL is part of the reward."""


class Ppo(PolicyGradient):
    name: Literal["ppo"]
    """A critic and GAE give an advantage per token; the KL is part of the per-token reward."""
    gamma: Share = 1.0
    """Discount per token."""
    gae_lambda: Share = 0.95
    """GAE's lambda."""
    value_clip_range: Positive = 0.2
    """The value loss is clipped this far from the values at sampling time."""


Algorithm = Annotated[Grpo | Ppo | Rloo | Reinforce, Field(discriminator="name")]
