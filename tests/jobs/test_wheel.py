import subprocess
import sys
import zipfile
from pathlib import Path

from running import ENVIRONMENT, Job

ROOT = Path(__file__).parents[2]


def test_the_wheel_trains_away_from_the_checkout(tmp_path, actor_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = (
        "import rlhfuse, rlhfuse_proto, rlhfuse_services\n"
        "def vowels(completions):\n"
        f"    places = [p.__file__ for p in (rlhfuse, rlhfuse_proto, rlhfuse_services)]\n"
        f"    return [all(place.startswith({str(tmp_path)!r}) for place in places)] * len(completions)"
    )
    job = Job(tmp_path / "job", actor_path, code=code)
    subprocess.run(job.command(), env=ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}, cwd=tmp_path, check=True)
    assert [line["reward_mean"] for line in job.metrics] == [1, 1, 1]
