"""The half of a backward pass that no earlier layer waits for: the products that give the weights' gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Product = Callable[[], None]


class WeightGradients:
    def __init__(self) -> None:
        self._deferred: list[Product] | None = None

    def take(self, product: Product) -> None:
        if self._deferred is None:
            product()
        else:
            self._deferred.append(product)

    @contextmanager
    def deferred_to(self, products: list[Product] | None) -> Iterator[None]:
        self._deferred = products
        try:
            yield
        finally:
            self._deferred = None


@torch.no_grad()
def finish(products: list[Product]) -> None:
    while products:
        products.pop()()  # one at a time, so that each frees its activations


def gradient_of(parameter: Tensor) -> Tensor:
    """Dense, and zero until something adds to it. Megatron keeps gradients in a buffer of its own."""
    if (in_buffer := getattr(parameter, "main_grad", None)) is not None:
        return in_buffer  # type: ignore[no-any-return]
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
