"""One rank's part of one trained model, with its gradient and its optimizer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rlhfuse.planning.work import Activity, Work
from rlhfuse.spec.training import Training
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.modeling.weight_gradients import gradient_of
from rlhfuse_services.trainer.backend import Updater
from rlhfuse_services.trainer.optimizers import allocate_moments
from rlhfuse_services.trainer.place import Place
from rlhfuse_services.weights.versioned import Versioned


class Learner:
    def __init__(self, weights: Versioned[TokenModel], updater: Updater, place: Place, training: Training) -> None:
        self.weights, self.place, self._updater, self._training = weights, place, updater, training
        own_rate = training.critic_learning_rate if weights.name == "critic" else None
        self._peak_learning_rate = training.learning_rate if own_rate is None else own_rate
        modules = weights.model.module.modules()
        self._embeddings = [m for m in modules if isinstance(m, torch.nn.Embedding) and not m.weight.is_meta]
        for embedding in self._embeddings:
            embedding.sparse = True  # a pack then adds to the rows that it used, not to the whole vocabulary
        allocate_moments(updater.optimizer, updater.shares)

    def open_gradients(self) -> None:
        """A sparse gradient must find a dense one to add to. A GPU opens all, so that what stays free is for passes."""
        model = self.weights.model
        for embedding in self._embeddings:
            gradient_of(embedding.weight)
        for weight in model.stage.weights if model.device.is_gpu else ():
            gradient_of(weight.parameter)

    def apply(self, denominator: float, learning_rate_share: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing is changed."""
        updater, timeline = self._updater, self.weights.model.device.timeline
        self.weights.is_changing = True
        self.place.ranks.meet()  # the wait for the others is no work
        with timeline.recording(Activity.REDUCE, Work(1, updater.summed_bytes), updater.summed_bytes > 0):
            updater.sum_gradients()
        with timeline.recording(Activity.OPTIMIZE, Work(1, sum(share.values.nbytes for share in updater.shares))):
            gradients = [share.values.grad for share in updater.shares if share.values.grad is not None]
            squares = (_square_norm(g) / share.updaters for g, share in zip(gradients, updater.shares, strict=True))
            own = sum(squares, self.weights.model.device.tensor(0, torch.float64))
            norm = math.sqrt(self.place.ranks.total(own)) / denominator
            if math.isfinite(norm):
                limit = self._training.max_grad_norm
                for gradient in gradients:
                    gradient.mul_((min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / denominator)
                for group in updater.optimizer.param_groups:
                    group["lr"] = self._peak_learning_rate * learning_rate_share
                updater.step()
            updater.clear_gradients()
        return norm

    def state(self, *, with_copies: bool) -> Iterator[Piece]:
        """The live tensors that a resume needs."""

        def named(kind: str, piece: Piece) -> Piece:
            return piece._replace(name=f"{self.weights.name}/{kind}/{piece.name}")

        for weight in self.weights.model.stage.weights:
            if with_copies or not weight.is_copy:
                yield from (named("weights", piece) for piece in weight.pieces())
        for weight, values, start, _ in self._updater.shares:
            for kind, tensor in (
                self._updater.optimizer.state[values].items() if with_copies or not weight.is_copy else ()
            ):
                if kind == "step":
                    yield from (named(kind, Piece(band.name, (), 0, 0, tensor.view(1, 1))) for band in weight.bands)
                else:
                    yield from (named(kind, piece) for piece in weight.pieces_of(tensor, start))


def _square_norm(tensor: Tensor) -> Tensor:
    # In pieces: one float32 sum over a large matrix loses digits.
    return torch.stack(torch._foreach_norm(tensor.reshape(-1).split(1 << 20))).double().square().sum()
