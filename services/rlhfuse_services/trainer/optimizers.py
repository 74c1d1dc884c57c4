"""The optimizer, and replicas that each run all of it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rlhfuse.spec.training import Training
from rlhfuse_services.modeling.pieces import Weight
from rlhfuse_services.modeling.weight_gradients import gradient_of
from rlhfuse_services.trainer.backend import Share
from rlhfuse_services.trainer.place import Place
from rlhfuse_services.trainer.ranks import sum_over


def create_optimizer(tensors: Sequence[Tensor], training: Training) -> torch.optim.Optimizer:
    groups = [
        {"params": [tensor for tensor in tensors if tensor.dim() > 1], "weight_decay": training.weight_decay},
        {"params": [tensor for tensor in tensors if tensor.dim() <= 1], "weight_decay": 0.0},
    ]
    if training.optimizer == "sgd":
        return torch.optim.SGD(groups, fused=True)
    return torch.optim.AdamW(
        groups, betas=(training.adam_beta1, training.adam_beta2), eps=training.adam_epsilon, fused=True
    )


def allocate_moments(optimizer: torch.optim.Optimizer, shares: Iterable[Share]) -> None:
    """Now rather than at the first step: a checkpoint loads into them, and too little memory shows at once."""
    for share in shares if isinstance(optimizer, torch.optim.AdamW) else ():
        moments = {name: torch.zeros_like(share.values) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[share.values] = {"step": torch.zeros((), device=share.values.device), **moments}


def sum_within_replica(weights: Iterable[Weight]) -> None:
    sum_over((gradient_of(weight.parameter), group) for weight in weights for group in weight.summed_over)


class Replicated:
    """They meet once per update, to sum their gradients. FSDP2 has summed those of the weights that it shards."""

    def __init__(self, weights: Sequence[Weight], place: Place, training: Training) -> None:
        self._weights, self._place, replicas = weights, place, place.grid.replicas
        self._on_every_replica = [weight for weight in weights if replicas > 1 and not weight.is_fully_sharded]
        self.shares: Sequence[Share] = [
            Share(
                weight, weight.local(weight.parameter), 0, 1 if weight.is_fully_sharded else weight.holders * replicas
            )
            for weight in weights
        ]
        self.optimizer = create_optimizer([share.values for share in self.shares], training)
        summed = [*self._on_every_replica, *(weight for weight in weights if weight.summed_over)]
        self.summed_bytes = sum(weight.parameter.nbytes for weight in summed)

    def sum_gradients(self) -> None:
        sum_within_replica(self._weights)
        sum_over((gradient_of(weight.parameter), self._place.data_group) for weight in self._on_every_replica)
        for share in self.shares:
            share.values.grad = share.weight.local(gradient_of(share.weight.parameter))

    def step(self) -> None:
        self.optimizer.step()

    def clear_gradients(self) -> None:
        """Frees their memory for the KV cache."""
        for share in self.shares:
            share.values.grad = share.weight.parameter.grad = None
