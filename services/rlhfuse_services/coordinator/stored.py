"""The JSON files that a run stores for its own later use, and their format version."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from rlhfuse.errors import UserError
from rlhfuse_services.coordinator.atomic import write_file

FORMAT_VERSION = 1


class Stored(BaseModel):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            text = path.read_bytes()
            if (version := Stored.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {version}; upgrade rlhfuse, which reads {FORMAT_VERSION}")
            return cls.model_validate_json(text)
        except (OSError, ValidationError) as error:
            raise UserError(f"{path} is damaged, or was not written by rlhfuse: {error!s:.200}") from None

    def write(self, path: Path) -> None:
        write_file(path, self.model_dump_json(indent=2, by_alias=True) + "\n")
