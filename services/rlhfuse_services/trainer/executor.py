"""Runs a rank's program: the tasks of any schedule, for any back end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from rlhfuse.planning.micro_batches import MicroBatch
from rlhfuse.planning.program import Action, Program
from rlhfuse.planning.work import Phase
from rlhfuse_services.modeling import weight_gradients
from rlhfuse_services.modeling.out_of_memory import SMALLER_PASSES, if_out_of_memory
from rlhfuse_services.modeling.passes import Passes
from rlhfuse_services.samples import Group
from rlhfuse_services.trainer.learner import Learner
from rlhfuse_services.trainer.losses import Targets
from rlhfuse_services.trainer.ranks import Ranks

SummedLoss = Callable[[Tensor, Targets], Tensor]


class StageRun:
    """One model's micro-batches on this rank."""

    def __init__(
        self, learner: Learner, groups: Sequence[Group], batches: Sequence[MicroBatch], loss: SummedLoss, is_timed: bool
    ) -> None:
        self._name, self._model, self._place = learner.weights.name, learner.weights.model, learner.place
        self._batches, self._loss, self._is_timed = batches, loss, is_timed
        self._passes = Passes(self._model, groups, batches)
        self._hidden: dict[int, Tensor] = {}
        self._deferred: dict[int, list[weight_gradients.Product]] = {}

    def message_shape(self, index: int, phase: Phase) -> tuple[int, int]:
        return self._batches[index].rows(phase), self._model.config.hidden_size

    def run(self, index: int, phase: Phase, received: Tensor | None) -> Tensor | None:
        """Returns what the neighbouring stage needs, if there is one."""
        if phase is Phase.FORWARD:
            with self._timed(index, phase):
                output = self._passes.forward(index, received)
            if not self._place.is_last:
                return output
            self._hidden[index] = output
        elif phase is Phase.WEIGHT_GRADIENT:
            with self._timed(index, phase):
                weight_gradients.finish(self._deferred.pop(index))
        else:
            gradient = self._loss_gradient(index) if received is None else received
            products = self._deferred.setdefault(index, []) if phase is Phase.INPUT_GRADIENT else None
            with self._timed(index, phase), self._model.device.weight_gradients.deferred_to(products):
                return self._passes.backward(index, gradient)
        return None

    def _loss_gradient(self, index: int) -> Tensor:
        """The loss is per token, so each chunk's logits go through their whole backward pass at once and are freed."""
        model, hidden = self._model, self._hidden.pop(index).requires_grad_()
        if len(hidden):
            with self._timed(index, Phase.LOSS):
                targets, next_ids = Targets.of(self._passes.samples(index), model.device), self._passes.next_ids(index)
                for rows in model.chunks(len(hidden)):
                    self._loss(model.token_outputs(hidden[rows], next_ids[rows]), targets[rows]).backward()
        return torch.zeros_like(hidden) if hidden.grad is None else hidden.grad

    def _timed(self, index: int, phase: Phase) -> AbstractContextManager[None]:
        model = self._model
        share = 1 if phase is Phase.LOSS else len(model.stage.layers) / model.config.num_hidden_layers
        work = self._batches[index].work(phase).scaled(share / self._place.grid.tensor)
        return model.device.timeline.recording(phase.of(self._name), work, self._is_timed)


@if_out_of_memory("while training", f"{SMALLER_PASSES}, or spec.sampling.maxNewTokens if one sample is longer")
def execute(program: Program, runs: Mapping[str, StageRun], ranks: Ranks) -> None:
    arriving: dict[tuple[str, int, Phase], Callable[[], Tensor]] = {}
    result: Tensor | None = None
    for action, model, index, phase, peer in program.instructions:
        if action is Action.RECEIVE:
            arriving[model, index, phase] = ranks.receive(runs[model].message_shape(index, phase), peer)
        elif action is Action.RUN:
            arrived = arriving.pop((model, index, phase), None)
            result = runs[model].run(index, phase, arrived() if arrived else None)
        else:  # it follows its task directly
            assert result is not None
            ranks.send(result, peer)
    ranks.finish_sends()
