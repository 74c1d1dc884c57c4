"""`rlhfuse submit --dry-run`: which files go with a manifest, and where pods find them."""

import base64
import json

import pytest
import yaml

from rlhfuse.cli import main
from rlhfuse.cluster.bundle import MAX_BUNDLE_BYTES
from running import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "project", "org/model")


@pytest.fixture
def objects(job, capsys):
    def print_them(*arguments):
        assert main(["submit", str(job.manifest), "--dry-run", *map(str, arguments)]) == 0
        # YAML 1.1, like kubectl.
        return {document["kind"]: document for document in yaml.safe_load_all(capsys.readouterr().out)}

    return print_them


def mounted(found):
    contents = found["ConfigMap"]["binaryData"]
    return {
        item["path"]: base64.b64decode(contents[item["key"]]) for item in found["RLHFJob"]["spec"]["files"]["items"]
    }


def test_it_sends_what_is_named_or_imported_and_nothing_else(job, objects, tmp_path):
    folder = job.manifest.parent
    (folder / "rewards.py").write_text("import json\nraise SystemExit\ndef vowels():\n    import near")
    (folder / "near.py").write_text("import rewards\nfrom lib.far import name")
    (folder / "lib").mkdir()
    (folder / "lib" / "far.py").write_text("from . import end")
    for name in ("lib/end.py", "lib/unused.py", "credentials.py", ".env"):
        (folder / name).touch()
    (tmp_path / "my données.jsonl").write_bytes(rows := '\ufeff{"prompt": "é"}\r\n'.encode())
    found = objects("--set", "data.path=../my données.jsonl", "-n", "team")

    files, spec = mounted(found), found["RLHFJob"]["spec"]
    modules = {f"project/{name}.py" for name in ("rewards", "near", "lib/far", "lib/end")}
    assert set(files) == {"my données.jsonl", *modules}
    assert files[spec["data"]["path"]] == rows
    assert spec["rewards"][0]["function"] == "project/rewards.py:vowels"
    assert spec["files"]["configMapName"] == found["ConfigMap"]["metadata"]["name"]
    assert {document["metadata"]["namespace"] for document in found.values()} == {"team"}


def test_values_keep_their_meaning(objects):
    reward = {"type": "model", "path": "org/judge", "label": "yes", "name": "1e3"}
    spec = objects("--set", f"rewards=[{json.dumps(reward)}]", "training.maxGradNorm=", "training.learningRate=1e-6")
    assert spec["RLHFJob"]["spec"]["rewards"] == [reward]
    assert {"maxGradNorm": None, "learningRate": 1e-6}.items() <= spec["RLHFJob"]["spec"]["training"].items()


def test_paths_of_the_pods_own_are_left_alone(objects):
    found = objects("--set", "data.path=/storage/rows.jsonl", "rewards.0.function=package.rewards:score")
    assert list(found) == ["RLHFJob"]
    assert found["RLHFJob"]["spec"]["data"]["path"] == "/storage/rows.jsonl"


@pytest.mark.parametrize(
    ("file", "content", "override", "message"),
    [
        ("prompts.jsonl", '{"prompt": "a"}\n{', "suspend=true", "prompts.jsonl, line 2: not valid JSON"),
        ("prompts.jsonl", " " * MAX_BUNDLE_BYTES, "suspend=true", "prompts.jsonl; put it on the job's claim"),
        ("rewards.py", "\ndef vowels(:", "suspend=true", "rewards.py, line 2"),
        ("other", "", "data.path=absent.jsonl", "spec.data.path: there is no file"),
        ("other", "", "models.actor.path=./model", "spec.models.actor.path: ./model is a folder on this machine"),
    ],
    ids=["row", "size", "syntax", "absent", "model"],
)
def test_refusals(job, capsys, file, content, override, message):
    (job.manifest.parent / file).write_text(content)
    assert main(["submit", str(job.manifest), "--dry-run", "--set", override]) == 1
    assert message in capsys.readouterr().err
