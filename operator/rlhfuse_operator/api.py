"""The operator's calls to the API server, on plain dictionaries: the client's typed models cost more than the calls."""

import json
from typing import Any

from kubernetes.client import ApiClient
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import API_VERSION, PLURAL

_TIMEOUT_SECONDS = 30
_COLLECTIONS = {
    "RLHFJob": (f"apis/{API_VERSION}", PLURAL),
    "NetworkPolicy": ("apis/networking.k8s.io/v1", "networkpolicies"),
} | {kind: ("api/v1", f"{kind.lower()}s") for kind in ("Event", "PersistentVolumeClaim", "Pod", "Secret", "Service")}


class Refusal(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = DynamicClient(client, discoverer=lambda *_: None)
        self._pod_version = 0

    def serves_jobs(self) -> bool:
        return self._call("get", f"apis/{API_VERSION}", unless=404) is not None

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._call("get", f"{_path(kind, namespace)}/{name}", unless=404)

    def create(self, wanted: Object) -> Object | None:
        """None if it exists already. A misspelt field is refused, where the API server would drop it."""
        path = _path(wanted["kind"], wanted["metadata"]["namespace"])
        return self._noted(self._call("post", path, wanted, unless=409, query_params=[("fieldValidation", "Strict")]))

    def delete(self, kind: str, metadata: Object) -> None:
        only_this_one = {"preconditions": {"uid": metadata["uid"]}}
        self._noted(self._call("delete", _path_of(kind, metadata), only_this_one, unless=404))

    def patch(self, kind: str, metadata: Object, changes: Object) -> None:
        merge = "application/merge-patch+json"
        self._noted(self._call("patch", _path_of(kind, metadata), changes, unless=404, content_type=merge))

    def replace_status(self, job: Object, status: Object) -> Object | None:
        """None if the job has changed since it was read."""
        return self._call("put", f"{_path_of('RLHFJob', job['metadata'])}/status", job | {"status": status}, unless=409)

    def warnings_about(self, metadata: Object) -> list[Object]:
        selector = f"involvedObject.uid={metadata['uid']},type=Warning"
        return self._items(_path("Event", metadata["namespace"]), field_selector=selector)

    def pods(self, namespace: str, selector: str) -> list[Object]:
        """From the API server's cache, which is cheap, and no older than any pod that we have seen or written."""
        version, path = self._pod_version, _path("Pod", namespace)
        since = {"resource_version": str(version), "resource_version_match": "NotOlderThan"} if version else {}
        try:
            return self._items(path, label_selector=selector, **since)
        except Refusal:
            self._pod_version = 0  # versions go back when etcd is restored
            raise

    def note_pod_version(self, version: str) -> None:
        self._pod_version = max(self._pod_version, int(version))

    def _noted(self, written: Object | None) -> Object | None:
        if written and written["kind"] == "Pod":
            self.note_pod_version(written["metadata"]["resourceVersion"])
        return written

    def _items(self, path: str, **options: Any) -> list[Object]:
        return list((self._call("get", path, **options) or {})["items"])

    def _call(
        self, method: str, path: str, body: Object | None = None, unless: int = 0, **options: Any
    ) -> Object | None:
        try:
            response = self._client.request(
                method, path, body, serialize=False, _request_timeout=_TIMEOUT_SECONDS, **options
            )
        except DynamicApiError as error:
            if error.status == unless:
                return None
            raise Refusal(error.status, error.summary()) from None
        answer: Object = json.loads(response.data)
        return answer


def _path(kind: str, namespace: str) -> str:
    root, plural = _COLLECTIONS[kind]
    return f"{root}/namespaces/{namespace}/{plural}"


def _path_of(kind: str, metadata: Object) -> str:
    return f"{_path(kind, metadata['namespace'])}/{metadata['name']}"
