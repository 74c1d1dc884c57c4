"""Methods that vLLM adds to each of its workers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


class WorkerExtension:
    vllm_config: Any
    model_runner: Any
    device: torch.device

    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        blocks: Tensor = get_kv_transfer_group().read(block_ids)
        return blocks

    def attention_backends(self) -> list[str]:
        return [group.backend.get_name() for groups in self.model_runner.attn_groups for group in groups]

    def begin_reload(self) -> None:
        """Layers are then loaded as at the start, into the storage that CUDA graphs have captured."""
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    def load_bucket(self, bucket: Tensor | tuple[Any, ...], shapes: dict[str, torch.Size]) -> None:
        """The first rank is on the sender's GPU, and passes the bucket on to the others."""
        sizes, ranks = [shape.numel() for shape in shapes.values()], get_tp_group()
        # A copy, because vLLM keeps a tensor until the rest of its layer has come.
        flat = torch.empty(sum(sizes), dtype=self.vllm_config.model_config.dtype, device=self.device)
        if ranks.is_first_rank:
            flat.copy_(bucket if isinstance(bucket, Tensor) else rebuild_cuda_tensor(*bucket))
        parts = ranks.broadcast(flat).split(sizes)
        tensors = [(name, part.view(shape)) for (name, shape), part in zip(shapes.items(), parts, strict=True)]
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(tensors)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # the sender reuses the bucket's memory

    def finish_reload(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.model_runner.get_model(), self.vllm_config.model_config)
