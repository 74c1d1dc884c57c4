"""The Reward gRPC service: everything that a finished sample needs before it can be trained on."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from rlhfuse.reward_function import Completion
from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_proto.v1.reward_pb2_grpc import RewardServicer
from rlhfuse_services.modeling.models import Critic, Policy
from rlhfuse_services.modeling.packing import evaluate
from rlhfuse_services.modeling.text import decode_completion
from rlhfuse_services.reward.source import RewardSource
from rlhfuse_services.samples import Group, samples_of
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.codec import decode_group, encode_group


class RewardService(RewardServicer):
    def __init__(
        self,
        sources: Sequence[RewardSource],
        tokenizer: Any,
        reference: Policy | None,
        critic: Versioned[Critic] | None,
        budget: int,
    ) -> None:
        self._sources, self._tokenizer, self._budget = sources, tokenizer, budget
        self._reference, self._critic = reference, critic
        self._threads = ThreadPoolExecutor(len(sources), "reward")

    def ScoreGroups(
        self, request_iterator: Iterator[samples_pb2.Group], context: grpc.ServicerContext
    ) -> Iterator[samples_pb2.Group]:
        groups = [decode_group(message) for message in request_iterator]
        completions = [list(self._read(group)) for group in groups]
        # Python rewards run in their own processes meanwhile; models take turns on the device.
        scoring = [self._threads.submit(source.score, completions) for source in self._sources]
        self._run_models(groups)
        for sample, *scores in zip(samples_of(groups), *(future.result() for future in scoring), strict=True):
            sample.scores = scores
        return map(encode_group, groups)

    def _read(self, group: Group) -> Iterator[Completion]:
        prompt_ids = group.prompt_ids.tolist()
        for sample in group.samples:
            ids = sample.completion_ids.tolist()
            sample.completion, gap = decode_completion(self._tokenizer, prompt_ids, ids)
            row = json.loads(group.row_json)  # afresh, since a reward function may change what it is given
            yield Completion(row["prompt"], row["columns"], sample.completion, ids, gap)

    def _run_models(self, groups: Sequence[Group]) -> None:
        if reference := self._reference:
            for sample, logprobs in reference.device.run(evaluate, reference, groups, self._budget).items():
                sample.reference_logprobs = logprobs
        if self._critic:
            (version,) = {sample.weight_version for sample in samples_of(groups)}
            critic = self._critic.at(version)
            for sample, values in critic.device.run(evaluate, critic, groups, self._budget).items():
                sample.values = values
