"""What every section of the manifest has in common."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class Contradiction(ValueError):
    """A field that is valid alone but not beside the others. `field` is its path from the section that raises."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(reason)
        self.field = field


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


_NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
Count = Annotated[int, Field(ge=1, le=2**31 - 1), _NOT_BOOLEAN]
Natural = Annotated[int, Field(ge=0, le=2**63 - 1), _NOT_BOOLEAN]
Number = Annotated[float, _NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0), _NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0), _NOT_BOOLEAN]
Share = Annotated[float, Field(ge=0, le=1), _NOT_BOOLEAN]
Seconds = Annotated[float, Field(gt=0, le=1_000_000), _NOT_BOOLEAN]
Text = Annotated[str, Field(min_length=1, max_length=4096)]
