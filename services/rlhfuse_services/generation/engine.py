"""What the generation service needs from an engine."""

from collections.abc import Sequence
from typing import Protocol

from rlhfuse_services.migration.tail import Migrating
from rlhfuse_services.samples import Group, Sample


class Engine(Migrating, Protocol):
    def submit(self, groups: Sequence[Group], step: int, weight_version: int) -> None:
        """Queues every member of each group. Refuses any version but that of its weights."""

    def advance(self) -> list[tuple[Group, Sample]]:
        """Decodes on for a moment, and returns the samples that finished."""

    def make_room(self) -> None:
        """Gives up the device's memory for other work, unless it has samples."""

    @property
    def is_idle(self) -> bool: ...
