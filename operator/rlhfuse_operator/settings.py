"""What the chart's values decide, as the operator reads it from its ConfigMap."""

from typing import Literal

from rlhfuse.spec.cluster import Storage
from rlhfuse.spec.pods import PodTemplate
from rlhfuse.spec.section import Section


class Settings(Section):
    watch_namespace: str | None = None
    """None: all of them."""
    operator_namespace: str
    operator_labels: dict[str, str]
    cpu_image: str
    cuda_image: str
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"]
    network_policy: bool
    storage: Storage
    pod_template: PodTemplate
