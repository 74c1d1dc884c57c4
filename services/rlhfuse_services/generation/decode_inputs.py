"""What a decode step is given: a few sizes, and tensors that hold all else. One CUDA graph serves each set of sizes."""

from collections import Counter
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from rlhfuse_services.generation.batch import Batch, Capacity
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.packing import prefix_length

_FEWEST_SLOTS, _FEWEST_TOKENS = 8, 256  # below these a GPU is no quicker, and each further shape costs a capture


class DecodeShape(NamedTuple):
    slots: int
    rows: int
    lanes: int
    """Slots for each row."""
    prefix_tokens: int
    own_tokens: int

    @classmethod
    def of(cls, batch: Batch, steps: int) -> Self:
        """The least that holds the batch for so many steps."""
        lanes = max(Counter(decoding.group for decoding in batch.slots).values())
        longest = max(len(decoding.token_ids) for decoding in batch.slots)
        return cls(len(batch.slots), len(batch.rows), lanes, max(map(prefix_length, batch.rows)), longest + steps)

    def bucketed(self, capacity: Capacity, group_size: int) -> Self:
        """One of a few shapes. Rows and lanes follow from the slots, so that they add none."""
        slots = _bucket(self.slots, _FEWEST_SLOTS, capacity.slots)
        return type(self)(
            slots,
            min(slots, capacity.rows),
            min(slots, group_size),
            _bucket(self.prefix_tokens, _FEWEST_TOKENS, capacity.prefix_tokens),
            _bucket(self.own_tokens, _FEWEST_TOKENS, capacity.completion_tokens),
        )


def _bucket(needed: int, least: int, most: int) -> int:
    return min(most, 1 << (max(needed, least) - 1).bit_length())


class DecodeInputs(NamedTuple):
    """A spare slot decodes token 0 with no prefix, into a shelf of the cache that no sample has."""

    token_ids: Tensor
    prefix_lengths: Tensor
    own_lengths: Tensor
    to_slots: Tensor
    to_lanes: Tensor

    @classmethod
    def of(cls, batch: Batch, shape: DecodeShape, heads: int, device: Device) -> Self:
        by_slot = np.zeros((3, shape.slots), np.int64)
        by_slot.T[: len(batch.slots)] = [(d.next_input, prefix_length(d.group), len(d.token_ids)) for d in batch.slots]
        return cls(*device.tensor(by_slot), *map(device.tensor, _lanes(batch, shape, heads)))

    def go_on_with(self, token_ids: Tensor) -> None:
        self.token_ids[: len(token_ids)].copy_(token_ids)
        self.own_lengths[: len(token_ids)].add_(1)


def _lanes(batch: Batch, shape: DecodeShape, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices from [row, head, lane] to [slot, head] and back. Each sample has a lane in its prompt's row."""
    row_of = {group: row for row, group in enumerate(batch.rows)}
    taken: Counter[int] = Counter()
    rows, lanes = [], []
    for decoding in batch.slots:
        rows.append(row_of[decoding.group])
        lanes.append(taken[rows[-1]])
        taken[rows[-1]] += 1
    used = ((np.array(rows)[:, None] * heads + np.arange(heads)) * shape.lanes + np.array(lanes)[:, None]).ravel()
    # What a spare slot or lane gives is never used, so each repeats the first.
    to_slots, to_lanes = (np.zeros(count * heads, np.int64) for count in (shape.slots, shape.rows * shape.lanes))
    to_slots[: len(used)], to_lanes[used] = used, np.arange(len(used))
    return to_slots, to_lanes
