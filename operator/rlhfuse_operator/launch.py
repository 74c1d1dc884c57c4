"""Creates what an attempt needs. Names are fixed by the job and the attempt, so doing it twice makes nothing twice."""

from dataclasses import replace

from rlhfuse.cluster.kubectl import Object
from rlhfuse_operator.api import Api, Refusal
from rlhfuse_operator.children.network import build_network
from rlhfuse_operator.children.pods import build_pods
from rlhfuse_operator.children.secret import build_secret
from rlhfuse_operator.children.storage import Place, place_of
from rlhfuse_operator.children.templates import main_container
from rlhfuse_operator.decisions.observed import Cause, Observed, Retry
from rlhfuse_operator.job import COORDINATOR, Job
from rlhfuse_operator.pod import Pod
from rlhfuse_operator.settings import Settings
from rlhfuse_operator.status import Output

_MALFORMED = (400, 413, 422)
_ACCESS_FIELDS = ("securityContext", "imagePullSecrets", "serviceAccountName", "nodeSelector", "tolerations")


def launch(seen: Observed, api: Api, settings: Settings) -> Observed:
    job, place, pods = seen.job, place_of(seen.job, settings), list(seen.pods)
    try:
        claim = _claim(job, place, api)
        if isinstance(claim, Cause):
            return replace(seen, obstacle=claim)
        for child in (build_secret(job), *build_network(job, settings)):
            api.create(child)
        wanted, existing = build_pods(job, settings, claim, place.path), {pod.name for pod in seen.current}
        for pod in wanted.values():
            if pod["metadata"]["name"] not in existing and (created := api.create(pod)):
                pods.append(Pod(created))
    except Refusal as refusal:
        retry = Retry.NEVER if refusal.code in _MALFORMED else Retry.COUNTED
        return replace(seen, pods=pods, obstacle=Cause("FailedCreate", str(refusal), retry))
    coordinator = wanted[COORDINATOR]
    output = Output(
        claim_name=place.claim_name,
        path=place.path,
        image=main_container(coordinator)["image"],
        access={field: coordinator["spec"][field] for field in _ACCESS_FIELDS if coordinator["spec"].get(field)},
    )
    return replace(seen, pods=pods, output=output)


def repair_network(job: Job, api: Api, settings: Settings) -> None:
    for child in build_network(job, settings):
        if not api.get(child["kind"], job.namespace, job.stem):
            api.create(child)


def _claim(job: Job, place: Place, api: Api) -> Object | Cause:
    claim = api.get("PersistentVolumeClaim", job.namespace, place.claim_name)
    claim = claim or (api.create(place.claim) if place.claim else None)
    name = f"the PersistentVolumeClaim {place.claim_name}"
    if not claim:
        return Cause("ClaimNotFound", f"{name} does not exist")
    if "deletionTimestamp" in claim["metadata"]:
        return Cause("ClaimDeleted", f"{name} is being deleted")
    if not {"ReadWriteOnce", "ReadWriteMany"} & set(claim["spec"]["accessModes"]):
        return Cause("InvalidJob", f"{name} must be ReadWriteOnce or ReadWriteMany: several pods write it", Retry.NEVER)
    return claim
