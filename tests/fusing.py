"""Jobs whose tails are long enough to migrate."""

LONG = {"sampling": {"maxNewTokens": 60}, "training": {"steps": 2, "promptsPerStep": 6}}
# Loaded by every worker. A tiny model decodes so quickly that a tail could end before anything overlaps it.
SLOW_DECODING = """
import os, signal, sys, time
if "rlhfuse_services.worker" in sys.orig_argv:
    from rlhfuse_services.generation.torch_engine import TorchEngine
    from rlhfuse_services.migration import service
    decode, send, receive = TorchEngine._decode, service.send, service.receive
    TorchEngine._decode = lambda *arguments: time.sleep(0.01) or decode(*arguments)
"""


def total(job, name):
    return sum(line[name] for line in job.metrics)


def migrating(mechanism):
    return {"migration": {"ratio": 0.7, "mechanism": mechanism}}
