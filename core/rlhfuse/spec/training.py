"""`spec.sampling` and `spec.training`."""

from typing import Annotated, Literal

from pydantic import Field

from rlhfuse.spec.section import Count, Natural, NonNegative, Positive, Section

Decay = Annotated[NonNegative, Field(lt=1)]


class Sampling(Section):
    max_new_tokens: Count = 256
    """Longest completion, its stop token included."""
    temperature: Positive = 1.0
    """Logits are divided by this."""
    top_k: Count | None = None
    """Sample among this many most likely tokens."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the fewest most likely tokens that hold this much probability, after `topK`."""


class Training(Section):
    steps: Count = 100
    """Rounds of sampling, scoring and training."""
    prompts_per_step: Count = 4
    """Prompts in a step. Each gives `groupSize` samples."""
    mini_batches: Count = 1
    """Optimizer updates per pass over a step's samples."""
    epochs: Count = 1
    """Passes over a step's samples."""
    learning_rate: NonNegative = 1e-6
    """The actor's peak learning rate."""
    critic_learning_rate: NonNegative | None = None
    """The critic's peak learning rate (`ppo`). Default: the actor's."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How learning rates fall toward 0 after the warm-up. They change once a step."""
    warmup_steps: Natural = 0
    """Steps over which learning rates rise linearly to their peak."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`sgd` is plain, with no momentum."""
    adam_beta1: Decay = 0.9
    """AdamW's first-moment decay."""
    adam_beta2: Decay = 0.999
    """AdamW's second-moment decay."""
    adam_epsilon: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, not to biases or norms."""
    max_grad_norm: NonNegative | None = 1.0
    """Each model's gradient is clipped to this norm. `0` or `null`: no clipping."""
    micro_batch_tokens: Count | None = None
    """Tokens in one pass: it sets memory use, never the result. Default: 512 on a CPU; on a GPU, by its room."""
    checkpoint_every: Count = 10
    """Steps between checkpoints. The last step has one too."""
    seed: Natural = 0
    """Seeds prompt order, sampling, mini-batches and the critic's head."""
