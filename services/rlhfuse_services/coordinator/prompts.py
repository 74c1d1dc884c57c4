"""The prompts of each step. All that the run can reach are encoded first, so that a bad row shows before training."""

import json
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Self

from rlhfuse.data.order import row_order
from rlhfuse.data.rows import Prompt, Row
from rlhfuse.errors import UserError
from rlhfuse.preflight import longest_prompt
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.worker_pb2 import EncodedPrompt
from rlhfuse_services.samples import Group, TokenIds
from rlhfuse_services.wire.codec import decode_ids

Encoder = Callable[[Sequence[Prompt]], Awaitable[Sequence[EncodedPrompt]]]

_ROWS_PER_CALL = 16  # rows of the largest size still fit one message


class PromptFeed:
    def __init__(self, spec: JobSpec, rows: Sequence[Row], usable: dict[int, TokenIds], rows_taken: int) -> None:
        self._rows, self._usable = rows, usable
        self._order = row_order(len(rows), shuffle=spec.data.shuffle, seed=spec.training.seed, start=rows_taken)
        self.rows_taken = rows_taken

    @classmethod
    async def prepare(
        cls,
        spec: JobSpec,
        rows: Sequence[Row],
        window: int,
        encode: Encoder,
        rows_taken: int,
        say: Callable[[str], None],
    ) -> Self:
        limit, too_long = longest_prompt(spec, window), []
        needed = spec.training.steps * spec.training.prompts_per_step * spec.sampling_rounds
        first_pass = islice(row_order(len(rows), shuffle=spec.data.shuffle, seed=spec.training.seed), len(rows))
        usable: dict[int, TokenIds] = {}
        while indices := list(islice(first_pass, min(_ROWS_PER_CALL, needed - len(usable)))):
            for index, encoded in zip(indices, await encode([rows[i].prompt for i in indices]), strict=True):
                if encoded.failure:
                    raise UserError(f"{spec.data.path}, line {rows[index].line}: {encoded.failure}")
                if len(ids := decode_ids(encoded.ids)) <= limit:
                    usable[index] = ids
                else:
                    too_long.append(rows[index].line)
        if not usable:
            raise UserError(
                f"{spec.data.path}: every prompt is longer than the {limit} tokens that "
                f"spec.sampling.maxNewTokens and spec.data.maxPromptTokens leave of the models' window of {window}"
            )
        if too_long:
            say(
                f"{len(too_long):,} of the {len(too_long) + len(usable):,} rows that this run reaches are longer than "
                f"{limit:,} tokens and will be skipped; the first is on line {min(too_long)}"
            )
        return cls(spec, rows, usable, rows_taken)

    def take(self, count: int, first_index: int) -> tuple[list[Group], int]:
        """The next groups, and how many rows were passed over for being too long."""
        groups: list[Group] = []
        taken_before = self.rows_taken
        while len(groups) < count:
            index = next(self._order)
            self.rows_taken += 1
            if index in self._usable:
                row_json = json.dumps({"prompt": self._rows[index].prompt, "columns": self._rows[index].columns})
                groups.append(Group(first_index + len(groups), index, self._usable[index], row_json))
        return groups, self.rows_taken - taken_before - count
