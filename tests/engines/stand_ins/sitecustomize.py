"""On the PYTHONPATH of a test, this lets the makers' CUDA wheel of vLLM run on a CPU."""

import os

if "VLLM_NO_USAGE_STATS" in os.environ and not os.environ.get("RLHFUSE_TEST_ON_GPU"):  # only in vLLM's own processes
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    import vllm_on_cpu

    vllm_on_cpu.install()
