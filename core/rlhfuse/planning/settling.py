"""Settles what a manifest leaves to the machines that it runs on."""

from collections.abc import Sequence
from typing import NamedTuple

from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.memory import sharded_if_needed
from rlhfuse.planning.sizes import Config, JobSizes
from rlhfuse.planning.topology import Role, plan_workers
from rlhfuse.planning.vllm_support import obstacle
from rlhfuse.spec.job import VLLM_TEMPERATURES, JobSpec


class Machine(NamedTuple):
    """What a worker has found."""

    hardware: Hardware
    gpu: str
    """The same for workers that share one; empty without one."""
    has_vllm: bool


def settled(spec: JobSpec, sizes: JobSizes, machines: Sequence[Machine]) -> JobSpec:
    workers, pairs = spec.workers, list(zip(plan_workers(spec.workers), machines, strict=True))
    has_own_gpus = len({machine.gpu for machine in machines} - {""}) == len(machines)
    generators = [machine for plan, machine in pairs if Role.GENERATION in plan.roles]
    if workers.generation.engine is None and has_own_gpus and _suits_vllm(spec, sizes.configs[spec.models.actor.path]):
        is_able = all(machine.has_vllm and machine.hardware.element_bytes == 2 for machine in generators)
        spec = spec.with_generation(engine="vllm") if is_able else spec
    # Trainers have an unencrypted process group anyway. Other workers give up gRPC's protection only for NCCL's speed.
    if workers.weight_sync is None and (has_own_gpus or len(machines) == workers.trainer.ranks):
        spec = spec.with_workers(weight_sync="broadcast")
    trainers = (machine.hardware for plan, machine in pairs if Role.TRAINER in plan.roles)
    return sharded_if_needed(spec, sizes, min(trainers, key=lambda hardware: hardware.memory))


def _suits_vllm(spec: JobSpec, actor: Config) -> bool:
    low, high = VLLM_TEMPERATURES
    return low <= spec.sampling.temperature <= high and not obstacle(actor)
