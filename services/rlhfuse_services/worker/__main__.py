import argparse

from rlhfuse.local.lifeline import Lifeline
from rlhfuse_services.worker.host import Host

parser = argparse.ArgumentParser(description="One worker of a job. The coordinator tells it what to load.")
parser.add_argument("--host", required=True, help="the address to listen on")
parser.add_argument("--port", type=int, default=0, help="default: a free one, which is reported to the launcher")
parser.add_argument("--local-index", type=int, default=0, help="the number of its first device on this machine")
parser.add_argument("--local-count", type=int, default=1, help="how many devices this machine's workers want")
arguments = parser.parse_args()

lifeline = None if arguments.port else Lifeline()
host = Host(arguments.host, arguments.port, arguments.local_index, arguments.local_count)
if lifeline:
    lifeline.report_port(host.port)
host.serve()
