"""Drives vLLM's engine core. Token ids go in and come out, so its tokenizer and output processing are left out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.inputs import tokens_input
from vllm.v1.engine import FinishReason

from rlhfuse.errors import JobError
from rlhfuse_services.generation.vllm.connector import MigrationConnector
from rlhfuse_services.generation.vllm.extension import WorkerExtension
from rlhfuse_services.generation.vllm.messages import Output, Request, Settings
from rlhfuse_services.migration.tail import CacheLayout

_WEIGHTS, _CACHE = "weights", "kv_cache"


class Core:
    def __init__(self, settings: Settings) -> None:
        connector = {
            "kv_connector": MigrationConnector.__name__,
            "kv_connector_module_path": MigrationConnector.__module__,
        }
        arguments = EngineArgs(
            **settings.options,
            skip_tokenizer_init=True,
            generation_config="vllm",  # none of the model's own sampling settings
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            disable_hybrid_kv_cache_manager=True,  # one list of blocks then serves all layers
            disable_log_stats=True,
            kv_transfer_config=KVTransferConfig(**connector, kv_role="kv_both"),
            worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        )
        self._settings, self._engine = settings, LLMEngine.from_engine_args(arguments)
        self._client, self._asleep = self._engine.engine_core, set[str]()
        self._core = self._client.engine_core
        self._connector: MigrationConnector = self._core.scheduler.connector

    def cache_layout(self) -> CacheLayout:
        block, backends = self._read([0])[0], self._on_workers("attention_backends")[0]
        return CacheLayout(tuple(block.shape), block.dtype, self._connector.block_tokens, f"vllm {backends}")

    def add(self, requests: Sequence[Request]) -> None:
        self._wake(_WEIGHTS, _CACHE)
        sampling, tasks = self._settings.sampling, self._engine.get_supported_tasks()
        for request in requests:
            parameters = SamplingParams(
                temperature=sampling.temperature,
                top_k=sampling.top_k or 0,
                top_p=sampling.top_p,
                seed=request.seed,
                max_tokens=request.max_tokens,
                stop_token_ids=list(self._settings.stop_ids),
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
            )
            if request.cache:
                self._connector.arriving[request.id] = request.cache
            prompt = tokens_input(list(request.token_ids))
            self._client.add_request(self._engine.input_processor.process_inputs(request.id, prompt, parameters, tasks))

    def step(self) -> list[Output]:
        return [_output(each) for each in self._client.get_output().outputs]

    def abort(self, cached_tokens: Mapping[str, int]) -> None:
        """Their caches can then be read, until `drain`."""
        self._client.abort_requests(list(cached_tokens))
        self._lifted = {name: self._connector.blocks_of_aborted(name, count) for name, count in cached_tokens.items()}

    def read_caches(self, group: Sequence[str], shared: int) -> list[torch.Tensor]:
        """The `shared` first blocks, then each request's own; or none, if any had a token that was not computed."""
        found = [ids for name in group if (ids := self._lifted[name])]
        wanted = [found[0][:shared], *(ids[shared:] for ids in found)] if len(found) == len(group) else []
        return list(map(self._read, wanted))

    def sleep(self) -> None:
        """The weights wait in host memory, and the cache is freed."""
        if _WEIGHTS not in self._asleep:
            self._wake(_CACHE)  # it falls asleep only as a whole
            self.drain()
            self._engine.sleep(level=1)
            self._asleep = {_WEIGHTS, _CACHE}

    def begin_reload(self) -> None:
        self._wake(_WEIGHTS)  # the buckets have the cache's room
        self.drain()
        if not self._engine.reset_prefix_cache():
            raise JobError("vLLM still holds caches of the old weights")
        self._on_workers("begin_reload")

    def load_bucket(self, *arguments: Any) -> None:
        self._on_workers("load_bucket", *arguments)

    def finish_reload(self) -> None:
        self._on_workers("finish_reload")

    def _wake(self, *parts: str) -> None:
        if wanted := self._asleep.intersection(parts):
            self._engine.wake_up(sorted(wanted))
            self._asleep -= wanted

    def drain(self) -> None:
        """Steps that were scheduled ahead hold blocks, and the workers have yet to hear of ended requests."""
        if self._core.scheduler.has_unfinished_requests():
            raise JobError("vLLM is still decoding")
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._client.get_output()

    def _read(self, block_ids: Sequence[int]) -> torch.Tensor:
        return torch.stack(self._on_workers("read_blocks", block_ids), dim=2)

    def _on_workers(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._engine.collective_rpc(method, args=arguments))


def _output(output: Any) -> Output:
    if output.finish_reason not in (None, FinishReason.STOP, FinishReason.LENGTH):
        raise JobError(f"vLLM ended a sample for the reason '{output.finish_reason}'")
    logprobs = output.new_logprobs.logprobs[:, 0].tolist() if output.new_token_ids else []  # the drawn token's is first
    prefilled = output.prefill_stats.num_computed_tokens - 1 if output.prefill_stats else 0
    return Output(output.request_id, output.new_token_ids, logprobs, output.finished, prefilled)
