"""Simulates generation and scoring at the RLHFuse paper's settings, with fusion off and on. Nothing is measured."""

import time

from rlhfuse.plan.lengths import log_normal
from rlhfuse.planning.costs import Costs, Hardware
from rlhfuse.planning.memory import CACHE_SHARE_OF_FREE_MEMORY
from rlhfuse.planning.simulator import simulate
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.tuning import NEVER, quickest_ratio
from rlhfuse.spec.job import JobSpec

GPUS, GPUS_PER_WORKER, BATCH, MINI_BATCH, PROMPT_TOKENS = 256, 8, 512, 64, 160
WORKER = Hardware(989e12 * GPUS_PER_WORKER, 3.35e12 * GPUS_PER_WORKER, 25e9 * GPUS_PER_WORKER, 80e9 * GPUS_PER_WORKER)
_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_SHAPES = {"13B": (40, 5120, 40, 13824), "33B": (60, 6656, 52, 17920), "65B": (80, 8192, 64, 22016)}
LLAMA = {name: dict(zip(_FIELDS, (*shape, 32000), strict=True)) for name, shape in _SHAPES.items()}
PAIRS = [("13B", "33B"), ("33B", "13B"), ("33B", "65B"), ("65B", "33B")]
LIMITS = (512, 1024, 2048)


def job(actor: str, critic: str, limit: int, is_fused: bool) -> JobSpec:
    return JobSpec.model_validate(
        {
            "algorithm": {"name": "ppo"},
            "models": {"actor": {"path": actor}, "critic": {"path": critic}},
            "data": {"path": "none"},
            "rewards": [{"type": "model", "path": critic}],
            "sampling": {"maxNewTokens": limit},
            "training": {"promptsPerStep": BATCH, "miniBatches": BATCH // MINI_BATCH},
            "workers": {"trainer": {"replicas": GPUS // GPUS_PER_WORKER}},
            "fusion": {"interStage": is_fused},
        }
    )


def main() -> None:
    began = time.perf_counter()
    print("actor critic  limit  unfused, s  fused, s  ratio   gain  at most  (simulated)")
    for actor, critic in PAIRS:
        for limit in LIMITS:
            unfused, fused = (job(actor, critic, limit, is_fused) for is_fused in (False, True))
            sizes, steps = JobSizes.of(fused, LLAMA), log_normal(fused, [PROMPT_TOKENS], median=limit / 4)
            free = WORKER.memory - sizes.actor.parameters * WORKER.element_bytes
            costs = Costs.estimated(sizes, WORKER, free * CACHE_SHARE_OF_FREE_MEMORY)
            _, generated, before, *_ = simulate(unfused, costs, steps, NEVER)
            ratio, prediction = quickest_ratio(fused, costs, steps)
            after = prediction.scored_seconds
            gains = f"{before / after:6.2f}x{before / generated:8.2f}x"  # at most, scoring would take no time at all
            print(f"{actor:>5}{critic:>7}{limit:7}{before:12.2f}{after:10.2f}{ratio:7g}{gains}")
    print(f"{time.perf_counter() - began:.1f} s for all")


if __name__ == "__main__":
    main()
