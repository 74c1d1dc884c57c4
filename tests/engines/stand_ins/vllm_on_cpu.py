"""Plain torch for the kernels that only vLLM's CPU build has. Its scheduler, blocks, models and sampler are its own."""

import json
import os

import torch
from vllm import EngineArgs, _custom_ops


def map_slots(starts, positions, block_table, slots, block_size):
    for row, (start, stop) in enumerate(zip(starts.tolist(), starts[1:].tolist(), strict=False)):
        blocks, offsets = positions[start:stop] // block_size, positions[start:stop] % block_size
        slots[start:stop] = block_table[row, blocks] * block_size + offsets


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache.transpose(1, 2)[slots // cache.shape[2], slots % cache.shape[2]] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    window, starts = options["sliding_window"], query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        own, positions = slice(starts[row], starts[row + 1]), torch.arange(length)
        blocks, offsets = block_table[row, positions // key_cache.shape[2]], positions % key_cache.shape[2]
        keys, values = (cache[blocks, :, offsets].transpose(0, 1) for cache in (key_cache, value_cache))
        distances = positions[own.start - own.stop :, None] - positions
        is_seen = (distances >= 0) & (distances < (window if window > 0 else length))
        keys, values = (each.repeat_interleave(query.shape[1] // len(keys), 0) for each in (keys, values))
        scores = query[own].transpose(0, 1) @ keys.mT * scale
        scores = torch.tanh(scores / cap) * cap if (cap := options["softcap"]) else scores
        output[own] = (scores.masked_fill(~is_seen, -torch.inf).softmax(-1) @ values).transpose(0, 1)


def draw(logits, seeds):
    noise = [torch.rand(logits.shape[1], generator=torch.Generator().manual_seed(seed)) for seed in seeds.tolist()]
    return (logits - (-torch.stack(noise).log()).log()).argmax(1)


def install():
    kernels = torch.ops._C
    kernels.init_cpu_memory_env = lambda _: None
    kernels.compute_slot_mapping_kernel_impl = map_slots
    kernels.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
    kernels.gelu_new = None  # looked up, and with custom operations off, never called
    kernels.fused_gumbel_argmax = draw
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = store
    _custom_ops.cpu_attention_with_kv_cache = attend

    forced = {"block_size": 32, "compilation_config": {"custom_ops": ["none"]}}
    forced |= json.loads(os.environ.get("RLHFUSE_TEST_VLLM_ARGUMENTS", "{}"))
    create = EngineArgs.__init__
    EngineArgs.__init__ = lambda self, **arguments: create(self, **arguments | forced)
