"""How a role's pods are shaped. Pod templates are Kubernetes' own, and only what rlhfuse merges is spelled out."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from rlhfuse.spec.section import Contradiction, Section, Text

MAIN_CONTAINER = "rlhfuse"
_QUANTITY = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$"


def _as_quantity(value: object) -> str:
    if not re.fullmatch(_QUANTITY, str(value)):
        raise ValueError("should be a Kubernetes quantity, such as 2, 500m or 16Gi")
    return str(value)


# Untyped in the CRD, because int-or-string would refuse the `cpu: 0.5` that a pod takes.
Quantity = Annotated[
    str,
    BeforeValidator(_as_quantity),
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True, "pattern": _QUANTITY, "minimum": 0}),
]


class Resources(Section):
    requests: dict[str, Quantity] | None = None
    """What the scheduler reserves."""
    limits: dict[str, Quantity] | None = None
    """The most that the container may use. Devices such as `nvidia.com/gpu` go here."""


class OpenSection(Section):
    model_config = ConfigDict(extra="allow")


class Named(OpenSection):
    name: Text
    """An entry replaces an earlier one of the same name."""


class Mount(OpenSection):
    name: Text
    """The volume."""
    mount_path: Text
    """Where it appears."""


class Container(OpenSection):
    name: Text
    """`rlhfuse` is the container that runs the job. Any other is added beside it."""
    image: Text | None = None
    """Default for `rlhfuse`: the chart's CUDA image if it asks for an NVIDIA GPU, else its CPU image."""
    resources: dict[str, Any] | None = None
    """As in a pod. The role's own `resources` are laid over these."""
    env: list[Named] | None = None
    """Environment variables, as in a pod."""
    volume_mounts: list[Mount] | None = None
    """As in a pod."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.name != MAIN_CONTAINER and not self.image:
            raise Contradiction("name", f"should be '{MAIN_CONTAINER}', or the container needs an image of its own")
        return self


class PodSpec(OpenSection):
    containers: Annotated[list[Container], Field(max_length=32)] | None = None
    """Merged by name."""
    volumes: list[Named] | None = None
    """As in a pod."""


class PodMetadata(Section):
    labels: dict[str, str] | None = None
    """Added to the pod's."""
    annotations: dict[str, str] | None = None
    """Added to the pod's."""


class PodTemplate(Section):
    metadata: PodMetadata | None = None
    """Labels and annotations."""
    spec: PodSpec | None = None
    """Any fields of a pod's spec; see `kubectl explain pod.spec`."""


class Pods(Section):
    resources: Resources | None = None
    """Kubernetes: the `requests` and `limits` of each of these pods."""
    pod_template: PodTemplate | None = None
    """Kubernetes: laid over `spec.podTemplate` for these pods."""
