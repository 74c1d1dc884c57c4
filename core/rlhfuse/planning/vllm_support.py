"""The actors that vLLM would refuse, or run wrongly."""

from rlhfuse.planning.sizes import Config, ModelSize

_SETTINGS = ("scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn", "use_sliding_window")
_HEAD_WIDTHS = (32, 64, 80, 96, 128, 256)


def obstacle(config: Config) -> str | None:
    size = ModelSize.of(config)
    if setting := next(filter(config.get, _SETTINGS), None):
        return f"it sets {setting}"
    if (width := size.cache_width // size.cache_heads) not in _HEAD_WIDTHS:
        return f"its heads are {width} wide"
    if config.get("model_type") == "qwen2" and size.query_width != size.hidden:  # it would cut the weights to fit
        return "it has a head_dim of its own, which vLLM's Qwen2 ignores"
    return None
