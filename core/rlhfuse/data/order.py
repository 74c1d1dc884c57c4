"""The order in which a run meets the rows of its data."""

from collections.abc import Iterator
from itertools import count

from rlhfuse.seeds import Purpose, random_stream


def row_order(rows: int, *, shuffle: bool, seed: int, start: int = 0) -> Iterator[int]:
    """Row indices, pass after pass without end, from position `start` of that sequence."""
    first_pass, offset = divmod(start, rows)
    for number in count(first_pass):
        order = random_stream(seed, Purpose.PROMPT_ORDER, number).permutation(rows) if shuffle else range(rows)
        yield from map(int, order[offset if number == first_pass else 0 :])
