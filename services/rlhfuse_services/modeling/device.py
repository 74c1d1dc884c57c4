"""A worker's device, and the one thread on which its services take turns to use it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, Self, TypeVar

import psutil
import torch

from rlhfuse.cluster.names import MEMORY_LIMIT_VARIABLE, NEEDS_GPU_VARIABLE
from rlhfuse.errors import JobError, UserError
from rlhfuse.planning.memory import token_budget
from rlhfuse_services.modeling.frozen import FrozenModels
from rlhfuse_services.modeling.out_of_memory import SPLIT_MODELS, if_out_of_memory
from rlhfuse_services.modeling.weight_gradients import WeightGradients
from rlhfuse_services.timeline import Timeline

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLAIN_CUDA_VARIABLE = "RLHFUSE_PLAIN_CUDA"
_LOGITS_BYTES = 2 << 30  # a chunk of them, on its way forward and back
_PASSING_TOKEN_BYTES = 1 << 20  # more than a token of a 70B model takes in a pass with no gradient
_BUDGET_SHARE_OF_ROOM = 0.5
_SMALLEST_BUDGET, _LARGEST_BUDGET = 1024, 16_384  # a longer pass would be no quicker for each token


def upload(values: Any, dtype: torch.dtype, place: torch.device) -> torch.Tensor:
    """From pinned memory, since a plain copy makes the host wait for all that a GPU has been given."""
    on_host = torch.tensor(values, dtype=dtype)
    return on_host.pin_memory().to(place, non_blocking=True) if place.type == "cuda" else on_host


class Device:
    def __init__(self, place: torch.device, dtype: torch.dtype = torch.float32, sharers: int = 1) -> None:
        self.place = place
        self.dtype = dtype
        """What matrix products run in. Trained weights are float32 whatever this is."""
        self.timeline = Timeline(self.synchronize)
        self.frozen = FrozenModels(place)
        self.weight_gradients = WeightGradients()
        self._sharers = sharers
        # One thread, because each thread that calls torch gets its own OpenMP team, and teams fight for the cores.
        self._thread = ThreadPoolExecutor(1, "device", initializer=self._claim)

    @classmethod
    def pick(cls, local_index: int, local_count: int) -> Self:
        """The device of one among the `local_count` workers of a machine."""
        if os.environ.get(NEEDS_GPU_VARIABLE):
            try:
                torch.cuda.init()
            except (AssertionError, RuntimeError) as error:
                raise JobError(f"the pod was given a GPU, and torch cannot use it: {error}") from None
            if (gpus := torch.cuda.device_count()) < local_count:
                raise UserError(f"spec.workers.trainer.resources: a pod has {gpus} GPU(s) for its {local_count} ranks")
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"), sharers=local_count)
        gpus = torch.cuda.device_count()
        place = torch.device("cuda", local_index % gpus)
        has_bfloat16 = torch.cuda.get_device_capability(place)[0] >= 8
        return cls(place, torch.bfloat16 if has_bfloat16 else torch.float32, -(-local_count // gpus))

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    @property
    def is_tuned(self) -> bool:
        """It uses CUDA graphs and fused attention. The variable is a way round a driver on which they fail."""
        return self.is_gpu and not os.environ.get(PLAIN_CUDA_VARIABLE)

    def token_budget(self, requested: int | None, token_bytes: float = _PASSING_TOKEN_BYTES) -> int:
        """Tokens in a pass that this device makes alone. On a GPU the default follows what is free now."""
        if requested or not self.is_gpu:
            return token_budget(requested, self.is_gpu)
        affordable = int(self.room_for_passes() * _BUDGET_SHARE_OF_ROOM / token_bytes)
        return min(_LARGEST_BUDGET, max(1, affordable // _SMALLEST_BUDGET) * _SMALLEST_BUDGET)

    def room_for_passes(self) -> int:
        return self.free_bytes() - _LOGITS_BYTES

    def free_bytes(self) -> int:
        if not self.is_gpu:
            free = psutil.virtual_memory().available // self._sharers
            limit = os.environ.get(MEMORY_LIMIT_VARIABLE)
            return max(0, min(free, int(limit) - psutil.Process().memory_info().rss)) if limit else free
        reusable = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] // self._sharers + reusable

    def release_spare_memory(self) -> None:
        """For another process on the same GPU."""
        self.frozen.send_home()
        if self.is_gpu:
            torch.cuda.empty_cache()

    def tensor(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return upload(values, dtype, self.place)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.place.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)

    def run(self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with if_out_of_memory(f"on {self.place}", SPLIT_MODELS):  # work that a setting can shrink has said so itself
            return self._thread.submit(work, *args, **kwargs).result()

    def synchronize(self) -> None:
        """Waits for its own work, not for the streams on which messages to other ranks are pending."""
        if self.is_gpu:
            torch.cuda.current_stream(self.place).synchronize()

    def _claim(self) -> None:
        if self.is_gpu:
            torch.cuda.set_device(self.place)
        elif self._sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self._sharers))
