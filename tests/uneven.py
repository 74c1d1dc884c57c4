"""Groups of every awkward shape, and their way forward and back through a model."""

import numpy as np

import making
import tiny
from rlhfuse.planning.micro_batches import cut
from rlhfuse_services.modeling.passes import Passes


def uneven_groups():
    random = np.random.default_rng(0)
    return [
        making.group(
            [making.sample(random.integers(tiny.VOCABULARY, size=n), m) for m, n in enumerate(lengths)], index, prompt
        )
        for index, (prompt, lengths) in enumerate([([7], (3, 1)), (range(4, 21), (14, 1, 9)), ((0, 9, 9), (6,))])
    ]


def add_gradients(model, groups, budget, loss):
    batches = cut([group.part for group in groups], budget)
    passes = Passes(model, groups, batches)
    for index in range(len(batches)):
        hidden = passes.forward(index).requires_grad_()
        loss(model.token_outputs(hidden, passes.next_ids(index))).backward()
        passes.backward(index, hidden.grad)
