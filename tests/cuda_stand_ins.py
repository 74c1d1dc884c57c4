"""The little of CUDA that Megatron's distributed optimizer asks for, so that its own code runs on gloo."""

import torch


def for_distributed_optimizer():
    from rlhfuse_services.trainer.megatron import distributed_optimizer

    distributed_optimizer.runs_on = lambda _: True
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = lambda *_: torch.cpu.current_stream()
    tensor = torch.tensor
    torch.tensor = lambda *a, **k: tensor(*a, **k | ({"device": "cpu"} if k.get("device") == "cuda" else {}))
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda t, *a, **k: (
        type_of(t, *a, **k) if a or k else type_of(t).replace("torch.", "torch.cuda.")
    )
