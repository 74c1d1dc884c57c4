"""Who can reach a running job, and what the operator may do."""

import base64
import json

import pytest

import kube
from kube import NAMESPACE, Refused, get, kubectl, on_claim
from rlhfuse_operator.children.secret import new_identity

# Run in a pod. It calls a worker with each part of the job's credentials left out in turn.
CALLER = """
import grpc, json, sys
from rlhfuse.cluster.names import TLS_NAME
given = json.load(sys.stdin)
ours, theirs = ({name: text.encode() for name, text in given[whose].items()} for whose in ("ours", "theirs"))
options = [("grpc.ssl_target_name_override", TLS_NAME)]

def call(client, token):
    tls = client and grpc.ssl_channel_credentials(ours["tls.crt"], client.get("tls.key"), client.get("tls.crt"))
    channel = grpc.secure_channel(given["address"], tls, options) if tls else grpc.insecure_channel(given["address"])
    try:
        channel.unary_unary("/rlhfuse.v1.Worker/Encode")(b"", timeout=20, metadata=[("rlhfuse-token", token)])
    except grpc.RpcError as error:
        return error.code().name
    return "OK"

token = given["ours"]["token"]
print(json.dumps([call(ours, token), call(None, token), call({"": b""}, token), call(theirs, token), call(ours, "x")]))
"""
BROWSER = """
import json, sys, urllib.error, urllib.request
answers = []
for path, token in json.load(sys.stdin):
    request = urllib.request.Request("http://127.0.0.1:8080" + path, headers={"Authorization": f"Bearer {token}"})
    try:
        answers.append(json.load(urllib.request.urlopen(request)))
    except urllib.error.HTTPError as error:
        answers.append(error.code)
print(json.dumps(answers))
"""
SLOW_REWARD = "import time\ndef vowels(completions):\n    time.sleep(0.02)\n    return list(map(len, completions))"


def test_a_running_job_answers_only_its_own(new_job):
    job = new_job(code=SLOW_REWARD, training={"steps": 100_000}).submit()
    status = job.reaches("Running", step=2)
    secret = {key: base64.b64decode(text).decode() for key, text in get("secret", status["secretName"])["data"].items()}
    coordinator, worker = status["coordinatorPod"], job.pod("trainer-0")

    # From inside the job, so that a NetworkPolicy is not what refuses.
    given = {"ours": secret, "theirs": new_identity(), "address": f"{worker['status']['podIP']}:50051"}
    codes = json.loads(kubectl("exec", "-i", coordinator, "--", "python", "-c", CALLER, given=given))
    assert codes == ["OK", "UNAVAILABLE", "UNAVAILABLE", "UNAVAILABLE", "UNAUTHENTICATED"]

    asked = [("/v1/status", ""), ("/v1/samples", "x"), ("/v1/metrics", "x")]
    asked += [("/v1/samples?step=1", secret["token"]), ("/v1/metrics?limit=2", secret["token"])]
    answers = json.loads(kubectl("exec", "-i", coordinator, "--", "python", "-c", BROWSER, given=asked))
    assert answers[0]["step"] >= 2
    assert answers[1:3] == [401, 401]
    assert answers[3] == list(
        map(json.loads, on_claim("cat", f"/storage/{job.name}/samples/000001.jsonl").splitlines())
    )
    assert [line["step"] for line in answers[4]] == [1, 2]

    for pod in job.pods():
        mounts = kubectl("exec", pod["metadata"]["name"], "--", "cat", "/proc/mounts").splitlines()
        assert not any("serviceaccount" in mount for mount in mounts)
        assert [mount.split()[2] for mount in mounts if " /dev/shm " in mount] == ["tmpfs"]
    shown = kubectl("logs", "deployment/rlhfuse-operator") + kubectl("logs", coordinator) + job.described
    assert secret["token"] not in shown + json.dumps(job.pods())

    (policy,) = get("networkpolicies", "-l", f"rlhfuse.io/job={job.name}")
    own, operator = policy["spec"]["ingress"]
    assert own == {"from": [{"podSelector": policy["spec"]["podSelector"]}]}
    assert selected(policy["spec"]["podSelector"]) == {pod["metadata"]["name"] for pod in job.pods()}
    assert [name[:16] for name in selected(operator["from"][0]["podSelector"])] == ["rlhfuse-operator"]
    assert operator["ports"] == [{"port": 8080, "protocol": "TCP"}]
    kubectl("delete", "networkpolicy,service", policy["metadata"]["name"])
    kube.eventually(lambda: len(get("networkpolicies,services", "-l", f"rlhfuse.io/job={job.name}")) == 2)


def selected(selector):
    labels = ",".join(f"{name}={value}" for name, value in selector["matchLabels"].items())
    return {pod["metadata"]["name"] for pod in get("pods", "-l", labels)}


@pytest.mark.parametrize(
    ("action", "namespace"),
    [
        ("get secrets", NAMESPACE),
        ("list secrets", NAMESPACE),
        ("delete persistentvolumeclaims", NAMESPACE),
        ("create pods --subresource=exec", NAMESPACE),
        ("patch rlhfjobs", NAMESPACE),
        ("create pods", "default"),
    ],
)
def test_the_operator_may_not(installed, action, namespace):
    operator = f"--as=system:serviceaccount:{NAMESPACE}:rlhfuse-operator"
    assert kubectl("auth", "can-i", "create", "pods", operator).strip() == "yes"
    with pytest.raises(Refused, match=r"^no"):
        kubectl("auth", "can-i", *action.split(), operator, namespace=namespace)


def test_the_roles_for_people(new_job):
    job = new_job(suspend=True)
    for role in ("viewer", "editor"):
        kubectl("create", "rolebinding", role, f"--role=rlhfuse-{role}", f"--user={role}")
    with pytest.raises(Refused, match="Forbidden"):
        kubectl("create", "-f", job.manifest, "--as=viewer")
    kubectl("create", "-f", job.manifest, "--as=editor")
    assert job.name in kubectl("get", "rlhfjobs", "--as=viewer")
    with pytest.raises(Refused, match="Forbidden"):
        kubectl("patch", "rlhfjob", job.name, "--subresource=status", "--type=merge", "-p={}", "--as=editor")
