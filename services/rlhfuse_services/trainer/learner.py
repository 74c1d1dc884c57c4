"""One trained model, with its gradient and its optimizer."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhfuse.planning.work import Activity, Work
from rlhfuse.spec.training import Training
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.packing import forward_packs
from rlhfuse_services.samples import Group
from rlhfuse_services.trainer.losses import Targets
from rlhfuse_services.trainer.replicas import Replicas
from rlhfuse_services.weights.versioned import Versioned


class Learner:
    def __init__(self, weights: Versioned[TokenModel], training: Training, peak_learning_rate: float) -> None:
        self.weights, self._training, self._peak_learning_rate = weights, training, peak_learning_rate
        self._parameters = dict(weights.model.module.named_parameters())
        for module in weights.model.module.modules():
            if isinstance(module, torch.nn.Embedding):
                module.sparse = True  # a pack then adds to the rows that it used, not to the whole vocabulary
        self._optimizer = _create_optimizer(list(self._parameters.values()), training)

    def accumulate(self, groups: Sequence[Group], summed_loss: Callable[[Tensor, Targets], Tensor]) -> None:
        model = self.weights.model
        self._gradients()
        for pack in forward_packs(model, groups, model.device.token_budget(self._training.micro_batch_tokens)):
            targets = Targets.of(pack.samples, model.device)
            # The loss is per token, so each chunk's logits go through their backward pass at once and are freed.
            hidden = pack.hidden.detach().requires_grad_()
            for rows in model.chunks(len(hidden)):
                summed_loss(model.token_outputs(hidden[rows], pack.next_ids[rows]), targets[rows]).backward()
            pack.hidden.backward(hidden.grad)

    def apply(self, replicas: Replicas, denominator: float, learning_rate_share: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing is changed."""
        gradients = self._gradients()
        replicas.sum(gradients)
        with self.weights.model.device.timeline.recording(Activity.OPTIMIZE, Work(1, self.weights.nbytes)):
            return self._step(gradients, denominator, learning_rate_share)

    def _step(self, gradients: list[Tensor], denominator: float, learning_rate_share: float) -> float:
        norm = _norm(gradients) / denominator
        if math.isfinite(norm):
            limit = self._training.max_grad_norm
            torch._foreach_mul_(gradients, (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / denominator)
            for group in self._optimizer.param_groups:
                group["lr"] = self._peak_learning_rate * learning_rate_share
            self._optimizer.step()
        self._optimizer.zero_grad()  # frees their memory for the KV cache
        return norm

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resume needs, named by parameter so that any layout can read them."""
        state = {}
        for name, parameter in self._parameters.items():
            state[f"{self.weights.name}/weights/{name}"] = parameter.detach()
            for kind, tensor in self._optimizer.state[parameter].items():
                state[f"{self.weights.name}/{kind}/{name}"] = tensor
        return state

    def _gradients(self) -> list[Tensor]:
        """Dense, and zero until a sample adds to them."""
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients


def _norm(tensors: Sequence[Tensor]) -> float:
    # In pieces: one float32 sum over a large matrix loses digits.
    pieces = [piece for tensor in tensors for piece in tensor.reshape(-1).split(1 << 20)]
    return float(torch.stack(torch._foreach_norm(pieces)).double().norm())


def _create_optimizer(parameters: Sequence[torch.nn.Parameter], training: Training) -> torch.optim.Optimizer:
    groups = [
        {"params": [tensor for tensor in parameters if tensor.dim() > 1], "weight_decay": training.weight_decay},
        {"params": [tensor for tensor in parameters if tensor.dim() <= 1], "weight_decay": 0.0},
    ]
    if training.optimizer == "sgd":
        return torch.optim.SGD(groups, fused=True)
    betas = (training.adam_beta1, training.adam_beta2)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=training.adam_epsilon, fused=True)
    # Made now rather than at the first step: a checkpoint loads into them, and too little memory shows at once.
    for tensor in parameters:
        moments = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
    return optimizer
