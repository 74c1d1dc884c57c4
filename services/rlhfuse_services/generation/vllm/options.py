"""The arguments that vLLM is started with, from the manifest and the memory that is free."""

from typing import Any

import torch
from transformers import PreTrainedModel

from rlhfuse.errors import UserError
from rlhfuse.planning.memory import cache_share
from rlhfuse.planning.sizes import ModelSize
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.device import Device

_SPARE_TOKENS = 256  # a sequence ends within a block, and vLLM keeps one block for itself
_PREFILL_TOKENS = 8192
_CUDA_BYTES = 3 << 30  # its context and graphs, and the NCCL communicators that are yet to be made
_TRIFLE = 0.001


def engine_options(
    spec: JobSpec, skeleton: PreTrainedModel, device: Device, *, sleeps: bool, spared_bytes: int
) -> dict[str, Any]:
    generation, element_bytes, config = spec.workers.generation, device.dtype.itemsize, skeleton.config
    tensor, size = generation.tensor_parallel, ModelSize.of(config.to_dict())
    token_bytes = size.cache_elements_per_token * element_bytes / tensor
    weight_bytes = skeleton.num_parameters() * element_bytes / tensor
    taken = weight_bytes + spared_bytes + device.is_gpu * _CUDA_BYTES
    room = int((device.free_bytes() - taken) * cache_share(spec) / token_bytes) - _SPARE_TOKENS
    if room <= spec.sampling.max_new_tokens:
        raise UserError(
            f"out of memory on {device.place}: vLLM's cache would hold {max(0, room):,} tokens; lower "
            "spec.sampling.maxNewTokens, or give generation its own workers or spec.workers.generation.tensorParallel"
        )
    longest_prompt = spec.data.max_prompt_tokens or config.max_position_embeddings
    window = min(room, config.max_position_embeddings, longest_prompt + spec.sampling.max_new_tokens)
    samples = min(generation.max_batch_size, spec.training.prompts_per_step * spec.algorithm.group_size)
    tokens = min(room + _SPARE_TOKENS, samples * (window + _SPARE_TOKENS))
    first = device.place.index or 0
    # There it would choose FlashInfer, which needs nvcc at run time.
    is_blackwell = device.is_gpu and torch.cuda.get_device_capability(device.place)[0] == 10
    return {
        "model": spec.models.actor.path,
        "hf_overrides": {"tie_word_embeddings": config.tie_word_embeddings},
        "config_format": "hf",
        "load_format": "dummy",  # the weights come as every later version does, so it reads them as the trainer has
        "attention_backend": "TRITON_ATTN" if is_blackwell else None,
        "dtype": device.dtype,
        "tensor_parallel_size": tensor,
        "device_ids": list(range(first, first + tensor)) if device.is_gpu else None,
        "max_model_len": window,
        "max_num_seqs": samples,
        "max_num_batched_tokens": max(samples, min(_PREFILL_TOKENS, samples * window)),
        "kv_cache_memory_bytes": int(tokens * token_bytes),
        "gpu_memory_utilization": _TRIFLE,  # with the cache's size given, it is only what must be free at the start
        "enable_sleep_mode": sleeps and device.is_gpu,
        "enforce_eager": not device.is_gpu,
    }
