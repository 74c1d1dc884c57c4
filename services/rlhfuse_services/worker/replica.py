"""A pod with several ranks: starts a worker for each, on consecutive ports, and ends when any of them does."""

import argparse
import os
import subprocess
import sys

from rlhfuse.cluster.names import MEMORY_LIMIT_VARIABLE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, required=True)
parser.add_argument("--port", type=int, required=True)
arguments, passed_on = parser.parse_known_args()

divided = (name for name in ("OMP_NUM_THREADS", MEMORY_LIMIT_VARIABLE) if name in os.environ)
environment = os.environ | {name: str(max(1, int(os.environ[name]) // arguments.ranks)) for name in divided}
command = [sys.executable, "-P", "-m", "rlhfuse_services.worker", *passed_on]
workers = [
    subprocess.Popen([*command, f"--port={arguments.port + rank}", f"--local-index={rank}"], env=environment)
    for rank in range(arguments.ranks)
]
status = os.waitstatus_to_exitcode(os.wait()[1])
for worker in workers:
    worker.kill()
sys.exit(status if status >= 0 else 128 - status)
