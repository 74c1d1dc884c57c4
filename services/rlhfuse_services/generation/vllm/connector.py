"""The KV connector through which caches leave and enter vLLM. Blocks are moved as they are, in any layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.request import RequestStatus

from rlhfuse_services.generation.vllm.messages import Cache

_NULL_BLOCK = 0  # stands for those that have slid out of an attention window


@dataclass
class _Loads(KVConnectorMetadata):  # type: ignore[misc]
    blocks: list[tuple[list[int], Tensor]] = field(default_factory=list)


class MigrationConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """vLLM makes one in its scheduler and one in each of its workers."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        (group,) = kv_cache_config.kv_cache_groups
        self.block_tokens: int = group.kv_cache_spec.block_size
        self._blocks: int = kv_cache_config.num_blocks
        self.arriving: dict[str, Cache] = {}
        self._aborted: dict[str, tuple[list[int], int]] = {}
        self._found_locally: dict[str, int] = {}
        self._loads = _Loads()

    # In the scheduler.

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self.arriving.pop(request.request_id, None)
        self._found_locally.pop(request.request_id, None)
        if request.status == RequestStatus.FINISHED_ABORTED:
            self._aborted[request.request_id] = block_ids, request.num_computed_tokens - request.num_in_flight_tokens
        return False, None

    def blocks_of_aborted(self, request_id: str, tokens: int) -> list[int] | None:
        """Those of its first `tokens`, if it had them all. They stay as they are until the next step is scheduled."""
        block_ids, computed = self._aborted.pop(request_id, ([], -1))
        block_ids = block_ids[: math.ceil(tokens / self.block_tokens)]
        return block_ids if computed >= tokens and _NULL_BLOCK not in block_ids else None

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        if not (cache := self.arriving.get(request.request_id)):
            return 0, False
        self._found_locally[request.request_id] = num_computed_tokens
        return max(0, cache.tokens - num_computed_tokens), False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if (cache := self.arriving.pop(request.request_id, None)) and num_external_tokens:
            first = self._found_locally.pop(request.request_id) // self.block_tokens
            lacking = torch.cat([cache.shared[first:], cache.own[max(0, first - len(cache.shared)) :]])
            block_ids = blocks.get_block_ids()[0][first : first + len(lacking)]
            real = [place for place, block_id in enumerate(block_ids) if block_id != _NULL_BLOCK]
            self._loads.blocks.append(([block_ids[place] for place in real], lacking[real]))

    def build_connector_meta(self, scheduler_output: Any) -> _Loads:
        loads, self._loads = self._loads, _Loads()
        return loads

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        # A kernel may divide each of the scheduler's blocks into several.
        self._layers = [
            kv_caches[name].unflatten(0, (self._blocks, -1)) for name in sorted(kv_caches, key=extract_layer_index)
        ]

    def read(self, block_ids: Sequence[int]) -> Tensor:
        """[block, layer, ...], in host memory. A layer at a time, as the device has little room to spare."""
        return torch.stack([layer[list(block_ids)].cpu() for layer in self._layers], dim=1)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        for block_ids, blocks in self._get_connector_metadata().blocks:
            own = blocks[:, :, get_tensor_model_parallel_rank()].to(self._layers[0].device)
            for layer, values in zip(self._layers, own.unbind(1), strict=True):
                layer[block_ids] = values

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are done before the pass begins."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Nothing is saved during a pass."""

    def wait_for_save(self) -> None:
        """Nothing is saved during a pass."""
