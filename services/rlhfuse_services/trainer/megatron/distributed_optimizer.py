"""Replicas that each update a slice of the weights, and so hold only that slice's moments."""

from collections.abc import Sequence
from itertools import chain

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig

from rlhfuse.spec.training import Training
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.stage import Stage
from rlhfuse_services.trainer.backend import Share
from rlhfuse_services.trainer.megatron.gpt_stage import process_groups
from rlhfuse_services.trainer.optimizers import create_optimizer, sum_within_replica
from rlhfuse_services.trainer.place import Place


def runs_on(device: Device) -> bool:
    """Megatron allocates its buffers on CUDA."""
    return device.is_gpu


class Distributed:
    def __init__(self, stage: Stage, place: Place, training: Training) -> None:
        self._weights, parameters = stage.weights, [weight.parameter for weight in stage.weights]
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
        self._model = DistributedDataParallel(
            stage.module.config,
            settings,
            stage.module,
            pg_collection=process_groups(place),
            full_param_layout=DistributedOptimizer.compute_full_param_layout(
                parameters, None, place.grid.replicas, settings
            ),
        )
        self.optimizer = create_optimizer(parameters, training)
        with torch.no_grad():
            self._distributed = DistributedOptimizer(
                self.optimizer,
                OptimizerConfig(use_distributed_optimizer=True),
                grad_scaler=None,
                init_state_fn=lambda *_: None,  # the learner allocates the moments
                model_chunks=[self._model],
                per_model_buffers={0: self._model.buffers},
                data_parallel_group=place.data_group,
                data_parallel_group_gloo=None,
                data_parallel_group_idx=0,
                distributed_optimizer_instance_id=0,
            )
        slices = dict(
            zip(chain(*self._distributed.model_fp32_groups), chain(*self._distributed.shard_fp32_groups), strict=True)
        )
        self.shares: Sequence[Share] = [
            Share(weight, own, int(own.storage_offset() - weight.parameter.storage_offset()), weight.holders)
            for weight in stage.weights
            if (own := slices.get(weight.parameter)) is not None
        ]
        self.summed_bytes = sum(parameter.nbytes for parameter in parameters)

    def sum_gradients(self) -> None:
        sum_within_replica(self._weights)
        self._model.finish_grad_sync()
        self._distributed.prepare_grads()

    def step(self) -> None:
        """It ends with every replica gathering the others' slices."""
        self._distributed.step_with_ready_grads()

    def clear_gradients(self) -> None:
        self._model.zero_grad_buffer()
