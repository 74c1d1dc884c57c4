"""The fields of `spec` that only Kubernetes reads. A local run checks them and otherwise ignores them."""

from typing import Annotated, Literal

from pydantic import Field

from rlhfuse.spec.pods import Pods, PodTemplate, Quantity
from rlhfuse.spec.section import Count, Natural, Section

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]
Key = Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
# No part is "." or "..", or begins with "..", so it stays inside its volume.
InnerPath = Annotated[str, Field(max_length=1024, pattern=r"^\.?[^./][^/]*(/\.?[^./][^/]*)*$")]
Tally = Annotated[Natural, Field(le=2**31 - 1)]


class Storage(Section):
    claim_name: ObjectName | None = None
    """An existing PersistentVolumeClaim. Default: `NAME-run`, which the operator creates and never deletes."""
    path: InnerPath | None = None
    """The run's folder inside the claim. Default: the job's name."""
    size: Quantity | None = None
    """Of a claim that the operator creates. Default: the chart's, 50Gi."""
    storage_class_name: ObjectName | None = None
    """Of a claim that the operator creates. Default: the chart's, or the cluster's."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] | None = None
    """Of a claim that the operator creates. `ReadWriteOnce`, the chart's default, keeps its users on one node."""


class FileItem(Section):
    key: Key
    """A key of the ConfigMap."""
    path: InnerPath
    """The relative path at which it appears."""


class Files(Section):
    config_map_name: ObjectName
    """The ConfigMap that relative paths are read from."""
    items: Annotated[list[FileItem], Field(max_length=256)] | None = None
    """Where its keys appear. Default: each under its own name."""


class HubToken(Section):
    secret_name: ObjectName
    """A Secret in the job's namespace."""
    key: Key = "token"
    """Its key that holds the token."""


class ClusterFields(Section):
    suspend: bool = False
    """Kubernetes: while true the job has no pods. It goes on from its last checkpoint, and spends no retry."""
    backoff_limit: Tally = 3
    """Kubernetes: restarts from the last checkpoint before the job has failed."""
    active_deadline_seconds: Count | None = None
    """Kubernetes: the job fails this long after it started or was last resumed."""
    startup_deadline_seconds: Count = 1800
    """Kubernetes: an attempt fails if its pods are not all running after this long. Time in a queue does not count."""
    ttl_seconds_after_finished: Tally | None = None
    """Kubernetes: the job and its pods are deleted this long after it ends. Its claim stays."""
    storage: Storage = Storage()
    """Kubernetes: the claim that holds the run's folder. Pods see it at `/storage`."""
    files: Files | None = None
    """Kubernetes: data and reward code. `rlhfuse submit` fills it in. Default: the ConfigMap `NAME-files`, if any."""
    hub_token: HubToken | None = None
    """Kubernetes: gives every pod `HF_TOKEN`, for private or gated models and data."""
    pod_template: PodTemplate | None = None
    """Kubernetes: laid over every pod of the job. The job's container is named `rlhfuse`."""
    coordinator: Pods = Pods()
    """Kubernetes: the pod that runs the training loop and holds the data's rows. It needs no GPU."""
