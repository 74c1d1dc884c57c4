"""What runs in a pod: its command, its environment and the job that it is given."""

import posixpath

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import (
    API_PORT,
    FILES_MOUNT,
    GROUP,
    MEMORY_LIMIT_VARIABLE,
    STORAGE_MOUNT,
    TLS_VARIABLE,
    WORKER_PORT,
)
from rlhfuse.planning.topology import PROCESS_ENVIRONMENT, TOKEN_VARIABLE
from rlhfuse.spec.paths import is_surely_folder, map_paths
from rlhfuse_operator.children.templates import for_main_container, overlay
from rlhfuse_operator.job import Job

_TLS_MOUNT, _JOB_MOUNT, _SCRATCH = "/etc/rlhfuse/tls", "/etc/rlhfuse/job", "/tmp"
_MANIFEST_ANNOTATION = f"{GROUP}/manifest"
_PYTHON = ["python", "-P", "-m"]


def coordinator_process(job: Job, output_path: str) -> Object:
    arguments = {
        "job": f"{_JOB_MOUNT}/job.json",
        "uid": job.uid,
        "output": f"{STORAGE_MOUNT}/{output_path}".replace("$", "$$"),  # or the kubelet would expand $(NAME) in it
        "host": "$(POD_IP)",
        "worker-hosts": f"{job.pod_name('{}')}.{job.stem}",
    }
    command = [
        *_PYTHON,
        "rlhfuse_services.coordinator.pod",
        *(f"--{name}={value}" for name, value in arguments.items()),
    ]
    pod = for_main_container(
        command=command,
        volumeMounts=[{"name": "rlhfuse-job", "mountPath": _JOB_MOUNT, "readOnly": True}],
    )
    # As a file, where it stays text and may be larger than a variable can be.
    source = {"path": "job.json", "fieldRef": {"fieldPath": f"metadata.annotations['{_MANIFEST_ANNOTATION}']"}}
    pod["spec"]["volumes"] = [{"name": "rlhfuse-job", "downwardAPI": {"items": [source]}}]
    pod["metadata"] = {"annotations": {_MANIFEST_ANNOTATION: _manifest_json(job)}}
    merged: Object = overlay(_process(job, "http", API_PORT), pod)
    return merged


def worker_process(job: Job, ranks: int, cpu_sharers: int) -> Object:
    arguments = ["--host=$(POD_IP)", f"--port={WORKER_PORT}", f"--local-count={cpu_sharers}"]
    module = ["rlhfuse_services.worker.replica", f"--ranks={ranks}"] if ranks > 1 else ["rlhfuse_services.worker"]
    pod = for_main_container(command=[*_PYTHON, *module, *arguments])
    merged: Object = overlay(_process(job, "grpc", WORKER_PORT), pod)
    return merged


def resource_variable(name: str, resource: str) -> Object:
    return {"name": name, "valueFrom": {"resourceFieldRef": {"resource": resource}}}


def _manifest_json(job: Job) -> str:
    def anchor(path: str, _: str) -> str:
        return posixpath.normpath(posixpath.join(FILES_MOUNT, path))

    return map_paths(
        job.manifest.without_cluster_fields(),
        file=anchor,
        model=lambda name, field: anchor(name, field) if is_surely_folder(name) else name,
    ).model_dump_json()


def _process(job: Job, port_name: str, port: int) -> Object:
    files = job.spec.files
    config_map: Object = {"name": files.config_map_name} if files else {"name": f"{job.name}-files", "optional": True}
    if files and files.items:
        config_map["items"] = [item.model_dump() for item in files.items]
    tls = {"secretName": job.stem, "items": [{"key": key, "path": key} for key in ("tls.crt", "tls.key")]}
    volumes = {
        _TLS_MOUNT: {"name": "rlhfuse-tls", "secret": tls},
        FILES_MOUNT: {"name": "rlhfuse-files", "configMap": config_map},
        _SCRATCH: {"name": "rlhfuse-scratch", "emptyDir": {}},
    }
    pod = for_main_container(
        env=_environment(job),
        workingDir=FILES_MOUNT,
        ports=[{"name": port_name, "containerPort": port}],
        # A kubelet's gRPC probe cannot speak TLS. Past start-up the coordinator checks the workers' health itself.
        startupProbe={"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 2**31 - 1},
        terminationMessagePolicy="FallbackToLogsOnError",
        volumeMounts=[{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    )
    pod["spec"]["volumes"] = list(volumes.values())
    return pod


def _environment(job: Job) -> list[Object]:
    # The pod's user may have no entry in /etc/passwd, which torch would look its name up in.
    plain = PROCESS_ENVIRONMENT | {TLS_VARIABLE: _TLS_MOUNT, "HOME": _SCRATCH, "USER": "rlhfuse"}
    secrets = {TOKEN_VARIABLE: {"name": job.stem, "key": "token"}}
    if hub := job.spec.hub_token:
        secrets["HF_TOKEN"] = {"name": hub.secret_name, "key": hub.key}
    return [
        *({"name": name, "value": value} for name, value in plain.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": source}} for name, source in secrets.items()),
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        resource_variable(MEMORY_LIMIT_VARIABLE, "limits.memory"),
    ]
