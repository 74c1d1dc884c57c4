"""Moves KV caches between two processes over TLS, beside a bare gRPC stream of as many bytes, and beside a prefill."""

import argparse
import multiprocessing
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, cast

import grpc
import numpy as np
import transformers
from google.protobuf.empty_pb2 import Empty

from rlhfuse.cluster.names import TLS_VARIABLE
from rlhfuse.errors import JobError, exit_status
from rlhfuse.planning.topology import PROCESS_ENVIRONMENT, TOKEN_VARIABLE
from rlhfuse.planning.work import Activity
from rlhfuse.spec.job import JobSpec
from rlhfuse_operator.children.secret import new_identity
from rlhfuse_proto.v1.migration_pb2 import AdoptRequest
from rlhfuse_proto.v1.migration_pb2_grpc import MigrationStub, add_MigrationServicer_to_server
from rlhfuse_services.generation.torch_engine import TorchEngine
from rlhfuse_services.migration.chunks import CHUNK_BYTES
from rlhfuse_services.migration.service import MigrationService
from rlhfuse_services.migration.tail import Lifted, Tail
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.loading import load_policy
from rlhfuse_services.samples import Group, Sample
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.server import create_server
from rlhfuse_services.wire.settings import connect, credentials, job_token, listen

SAMPLES, REPEATS = 4, 9


class Worker:
    def __init__(self, model: str, longest: int, index: int) -> None:
        transformers.logging.disable_progress_bar()
        job = {"algorithm": {"name": "grpo"}, "models": {"actor": {"path": model}}, "data": {"path": "none"}}
        rest = {"rewards": [{"type": "python", "function": "a.py:b"}], "sampling": {"maxNewTokens": longest + 3}}
        spec, self.device = JobSpec.model_validate(job | rest), Device.pick(index, 2)
        actor = Versioned("actor", self.device.run(load_policy, model, "MODEL", self.device, spec.sampling))
        self.engine = TorchEngine(actor, [], spec)
        self.service = MigrationService(self.engine, self.device, patience_seconds=60)

    def prefill(self, length: int) -> float:
        """Seconds for a prompt and samples of this length, on an engine that is already decoding."""
        for index, tokens in enumerate((1, length)):
            ids = np.arange(tokens, dtype=np.int32)
            samples = [Sample(member, 0, ids, np.zeros(tokens, np.float32), False) for member in range(SAMPLES)]
            self.device.run(self.engine.adopt, Lifted([Tail(Group(index, 0, ids, "", samples))], 1, 0))
            self.device.run(self.engine.advance)
        return [span for span in self.device.timeline.take() if span.activity is Activity.PREFILL][-1].seconds


def bare_stream(size: bytes, _: object) -> Iterator[bytes]:
    chunk = os.urandom(16) * (CHUNK_BYTES // 16)
    return (chunk[: int(size) - sent] for sent in range(0, int(size), CHUNK_BYTES))


def be_source(model: str, longest: int, pipe: Connection) -> None:
    worker, server = Worker(model, longest, 0), create_server(job_token())
    add_MigrationServicer_to_server(worker.service, server)
    bare: Any = {"Stream": grpc.unary_stream_rpc_method_handler(bare_stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", bare)])
    pipe.send(f"127.0.0.1:{listen(server, '127.0.0.1:0')}")
    server.start()
    while length := pipe.recv():
        pipe.send(worker.prefill(length))


def read_bare(address: str, size: int) -> None:
    with connect(address) as channel:
        stream: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream("/Bare/Stream")
        for _ in stream(b"%d" % size, metadata=credentials()):
            pass


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def be_destination(model: str, lengths: list[int], pipe: Connection) -> None:
    worker, address = Worker(model, max(lengths), 1), pipe.recv()
    print("tokens      MB  bare, MB/s  cache, MB/s  share  move, ms  prefill, ms  they tie at, MB/s")
    for length in lengths:
        pipe.send(length)
        prefill = pipe.recv()
        with connect(address) as channel:
            lifted = [decode_group(each) for each in MigrationStub(channel).Lift(Empty(), metadata=credentials())]
        group = next(group for group in lifted if group.index)
        group.prompt_ids = np.arange(length, dtype=np.int32)
        request = AdoptRequest(groups=[encode_group(group)], step=1, weight_version=0, cache_source=address)
        adopt = partial(worker.service.Adopt, request, cast(Any, None))
        if (receipt := adopt()).failure:
            raise JobError(receipt.failure)
        pairs = []
        for _ in range(REPEATS):
            worker.engine.lift()
            pairs.append((timed(adopt), timed(partial(read_bare, address, receipt.cache_bytes))))
        (moved, bare), size = map(median, zip(*pairs, strict=True)), receipt.cache_bytes / 1e6
        print(
            f"{length:6}{size:8.1f}{size / bare:12.0f}{size / moved:13.0f}{bare / moved:7.0%}"
            f"{moved * 1e3:10.0f}{prefill * 1e3:13.0f}{size / prefill:19.0f}"
        )
    pipe.send(0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4, 16, 64, 256, 1024])
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in new_identity().items():
            Path(folder, name).write_text(text)
        os.environ.update(PROCESS_ENVIRONMENT | {TLS_VARIABLE: folder, TOKEN_VARIABLE: secrets.token_hex()})
        ours, theirs = context.Pipe()
        source = context.Process(target=be_source, args=(arguments.model, max(arguments.lengths), theirs), daemon=True)
        destination = context.Process(target=be_destination, args=(arguments.model, arguments.lengths, ours))
        for process in (source, destination):
            process.start()
        for end in (ours, theirs):
            end.close()
        destination.join()
    return destination.exitcode or 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
