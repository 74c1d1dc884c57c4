"""Which workers a job has, and what each of them does. Whatever starts workers starts these."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from rlhfuse.spec.job import JobSpec
from rlhfuse.spec.workers import Workers

TOKEN_VARIABLE = "RLHFUSE_TOKEN"

# By default glibc returns large blocks to the kernel, and every tensor then pays to fault its pages in again.
# Its caches of small blocks are off because they pin the gaps between tensors, which then cannot merge.
_MALLOC = {"mmap_max": 0, "trim_threshold": 1 << 40, "arena_max": 1, "hugetlb": 1, "tcache_count": 0, "mxfast": 0}
MEMORY_ENVIRONMENT = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    # oneDNN keeps a kernel for each matrix shape, in two caches, and the shape of a pack seldom comes again.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}
PROCESS_ENVIRONMENT = MEMORY_ENVIRONMENT | {
    "GRPC_VERBOSITY": "NONE",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": ":backslashreplace",
}


class Role(StrEnum):
    GENERATION = "generation"
    REWARD = "reward"
    TRAINER = "trainer"


@dataclass(frozen=True)
class WorkerPlan:
    """One process."""

    name: str
    roles: frozenset[Role]
    replica: str
    """The pod that it runs in."""
    local_rank: int
    devices: int


def plan_workers(workers: Workers) -> list[WorkerPlan]:
    """Trainers come first, in rank order. They also take every role that has no replicas of its own."""
    replicas = {
        Role.TRAINER: workers.trainer.replicas,
        Role.GENERATION: workers.generation.replicas,
        Role.REWARD: workers.reward.replicas,
    }
    hosted = {role for role, count in replicas.items() if count == 0}
    plans = []
    for role, count in replicas.items():
        roles, ranks = frozenset({role, *hosted} if role is Role.TRAINER else {role}), ranks_per_replica(workers, role)
        devices = workers.generation.tensor_parallel if role is Role.GENERATION else 1
        for replica in (f"{role}-{index}" for index in range(count)):
            names = (replica + f".{rank}" * (ranks > 1) for rank in range(ranks))
            plans += [WorkerPlan(name, roles, replica, rank, devices) for rank, name in enumerate(names)]
    return plans


def ranks_per_replica(workers: Workers, role: str) -> int:
    return workers.trainer.devices_per_replica if role == Role.TRAINER else 1


def runs_scoring_models(roles: Collection[Role], spec: JobSpec) -> bool:
    """The reference, the critic and reward models. Reward functions stay with the reward role, as do its secrets."""
    helps = Role.GENERATION in roles and spec.fusion.inter_stage and spec.fusion.shared_scoring
    return bool(spec.reference or spec.critic or spec.reward_models) and (Role.REWARD in roles or helps)


def copies_to_refresh(roles: Collection[Role], spec: JobSpec) -> list[str]:
    """The trained models of which a worker holds a whole copy that no trainer of its own updates."""
    if Role.TRAINER in roles and spec.workers.trainer.shares_weights:
        return ["actor"] * (Role.GENERATION in roles and spec.uses_vllm)
    return ["actor"] * (Role.GENERATION in roles) + ["critic"] * (
        bool(spec.critic) and runs_scoring_models(roles, spec)
    )
