"""Which workers a job has, and what each of them does. Whatever starts workers starts these."""

from dataclasses import dataclass
from enum import StrEnum

from rlhfuse.spec.workers import Workers

TOKEN_VARIABLE = "RLHFUSE_TOKEN"

# By default glibc returns large blocks to the kernel, and every tensor then pays to fault its pages in again.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}


class Role(StrEnum):
    GENERATION = "generation"
    REWARD = "reward"
    TRAINER = "trainer"


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    roles: frozenset[Role]


def plan_workers(workers: Workers) -> list[WorkerPlan]:
    """Trainers come first, in rank order. They also take every role that has no replicas of its own."""
    replicas = {
        Role.TRAINER: workers.trainer.replicas,
        Role.GENERATION: workers.generation.replicas,
        Role.REWARD: workers.reward.replicas,
    }
    hosted = {role for role, count in replicas.items() if count == 0}
    return [
        WorkerPlan(f"{role}-{index}", frozenset({role, *hosted} if role is Role.TRAINER else {role}))
        for role, count in replicas.items()
        for index in range(count)
    ]
