"""The Megatron-Core back end."""

import warnings

# Its import warns of each optional library that is absent, on every rank.
with warnings.catch_warnings(action="ignore"):
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.optimizer  # noqa: F401
