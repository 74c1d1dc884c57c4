"""A worker as the coordinator calls it: every call has the job's token and a deadline, and a failure has a name."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import grpc
from grpc.aio import (
    StreamStreamMultiCallable,
    StreamUnaryMultiCallable,
    UnaryStreamMultiCallable,
    UnaryUnaryMultiCallable,
)
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rlhfuse.errors import JobError, UserError
from rlhfuse.planning.topology import WorkerPlan
from rlhfuse.spec.workers import Workers
from rlhfuse_proto.v1 import (
    generation_pb2_grpc,
    migration_pb2_grpc,
    reward_pb2_grpc,
    trainer_pb2_grpc,
    weights_pb2_grpc,
    worker_pb2_grpc,
)
from rlhfuse_services.wire.settings import connect_async, credentials

Request = TypeVar("Request")
Response = TypeVar("Response")

_HEALTH_PERIOD_SECONDS = 1


class Peer:
    def __init__(self, plan: WorkerPlan, address: str, workers: Workers) -> None:
        self.name, self.roles, self.address = plan.name, plan.roles, address
        self._deadlines = workers
        self.channel = connect_async(address)
        self.worker = cast("worker_pb2_grpc.WorkerAsyncStub", worker_pb2_grpc.WorkerStub(self.channel))
        self.generation = cast(
            "generation_pb2_grpc.GenerationAsyncStub", generation_pb2_grpc.GenerationStub(self.channel)
        )
        self.migration = cast("migration_pb2_grpc.MigrationAsyncStub", migration_pb2_grpc.MigrationStub(self.channel))
        self.reward = cast("reward_pb2_grpc.RewardAsyncStub", reward_pb2_grpc.RewardStub(self.channel))
        self.trainer = cast("trainer_pb2_grpc.TrainerAsyncStub", trainer_pb2_grpc.TrainerStub(self.channel))
        self.weights = cast("weights_pb2_grpc.WeightsAsyncStub", weights_pb2_grpc.WeightsStub(self.channel))

    async def call(
        self,
        method: "UnaryUnaryMultiCallable[Request, Response] | StreamUnaryMultiCallable[Request, Response]",
        request: Request | Iterator[Request],
    ) -> Response:
        with self._named_failure("callDeadlineSeconds"):
            return await method(cast(Any, request), **self._call_options())

    async def stream(
        self,
        method: "StreamStreamMultiCallable[Request, Response] | UnaryStreamMultiCallable[Request, Response]",
        request: Request | Iterator[Request],
    ) -> AsyncIterator[Response]:
        with self._named_failure("callDeadlineSeconds"):
            async for response in method(cast(Any, request), **self._call_options()):
                yield response

    async def watch_health(self) -> None:
        """Never returns: it raises when the worker is dead or frozen."""
        health: Any = health_pb2_grpc.HealthStub(cast(Any, self.channel))
        with self._named_failure("healthDeadlineSeconds"):
            while True:
                await health.Check(health_pb2.HealthCheckRequest(), timeout=self._deadlines.health_deadline_seconds)
                await asyncio.sleep(_HEALTH_PERIOD_SECONDS)

    def _call_options(self) -> dict[str, Any]:
        return {"timeout": self._deadlines.call_deadline_seconds, "metadata": credentials()}

    @contextmanager
    def _named_failure(self, deadline_field: str) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise UserError(error.details()) from None
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise JobError(f"{self.name} did not answer within spec.workers.{deadline_field}") from None
            raise JobError(f"{self.name} failed: {error.details()}") from None
