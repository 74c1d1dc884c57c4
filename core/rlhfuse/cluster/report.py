"""What a coordinator tells the operator: over HTTP while it runs, and in its termination message."""

from pydantic import BaseModel, Field

from rlhfuse.errors import JobError, UserError
from rlhfuse.redaction import printable, redact

_LONGEST_ERROR_BYTES = 1500  # the kubelet cuts a termination message at 4 KiB, and sooner in a pod of many containers


class Standing(BaseModel):
    """How far training has come. It holds nothing of the prompts or samples."""

    step: int = Field(default=0, ge=0, lt=2**31, description="Steps finished.")
    reward: float | None = Field(default=None, allow_inf_nan=False, description="The last step's mean reward.")
    kl: float | None = Field(default=None, allow_inf_nan=False, description="The last step's KL to the reference.")
    has_begun: bool = Field(default=False, description="False while the data is read and the models load.")
    unreachable: str = Field(default="", description="A worker that it has long tried to connect to, and the error.")


class LastWords(BaseModel):
    standing: Standing
    error: str = ""
    is_users_error: bool = False
    """The same job would fail in the same way again."""

    @classmethod
    def of(cls, standing: Standing, error: Exception | None) -> "LastWords":
        if error is None:
            return cls(standing=standing)
        text = printable(redact(str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}"))
        short = text.encode()[:_LONGEST_ERROR_BYTES].decode(errors="ignore")
        return cls(standing=standing, error=short, is_users_error=isinstance(error, UserError))
