"""How much a stage keeps for its backward pass, and whether the device has room for that."""

from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.memory import saved_bytes_per_token
from rlhfuse.planning.sizes import ModelSize, Network
from rlhfuse_services.modeling.stage import Stage

_HELD_PER_BUDGETED_TOKEN = 1.5  # a pack, and the prompts that it shares with other packs
_SHARE_OF_ROOM = 0.75


def token_bytes(stage: Stage) -> float:
    size, device = ModelSize.of(stage.config.to_dict()), stage.device
    hardware = Hardware.typical(0, device.dtype.itemsize, device.is_gpu, overlaps_functions=False)
    return saved_bytes_per_token(Network(size, has_logits=False), hardware) * len(stage.layers) / size.layers


def training_budget(stage: Stage, requested: int | None) -> int:
    """For a rank that trains alone, and whose gradients are allocated."""
    return stage.device.token_budget(requested, _HELD_PER_BUDGETED_TOKEN * token_bytes(stage))


def would_not_fit(stage: Stage, tokens: int) -> bool:
    """Asked before each pass, so it counts the micro-batches that a pipeline stage already holds."""
    return stage.device.is_gpu and tokens * token_bytes(stage) > _SHARE_OF_ROOM * stage.device.room_for_passes()
