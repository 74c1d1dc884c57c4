"""The Reward gRPC service: everything that a finished sample needs before it can be trained on."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from rlhfuse.planning.work import Activity, Work, one_pass
from rlhfuse.reward_function import Completion
from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_proto.v1.reward_pb2_grpc import RewardServicer
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.models import Critic, Policy
from rlhfuse_services.modeling.passes import evaluate
from rlhfuse_services.modeling.text import decode_completion
from rlhfuse_services.reward.source import RewardSource
from rlhfuse_services.samples import Group, samples_of
from rlhfuse_services.weights.versioned import Versioned
from rlhfuse_services.wire.codec import decode_group, encode_group

Messages = Iterator[samples_pb2.Group]


@dataclass
class RewardService(RewardServicer):
    functions: Sequence[RewardSource]
    reward_models: Sequence[RewardSource]
    reference: Policy | None
    critic: Versioned[Critic] | None
    tokenizer: Any
    device: Device
    budget: int
    make_room: Callable[[], None]

    def RunModels(self, request_iterator: Messages, context: grpc.ServicerContext) -> Messages:
        groups, run = [decode_group(message) for message in request_iterator], self.device.run
        with self.device.timeline.recording(Activity.SCORE, one_pass(group.part for group in groups)):
            run(self.make_room)
            run(self.device.frozen.bring)
            with self._scoring(self.reward_models, groups):  # they tokenize meanwhile, and take turns on the device
                if self.reference:
                    for sample, logprobs in run(evaluate, self.reference, groups, self.budget).items():
                        sample.reference_logprobs = logprobs
                if self.critic:
                    (version,) = {sample.weight_version for sample in samples_of(groups)}
                    for sample, values in run(evaluate, self.critic.at(version), groups, self.budget).items():
                        sample.values = values
        return map(encode_group, groups)

    def CallFunctions(self, request_iterator: Messages, context: grpc.ServicerContext) -> Messages:
        groups = [decode_group(message) for message in request_iterator]
        work = Work(1, sum(len(group.samples) for group in groups))
        with self.device.timeline.recording(Activity.FUNCTIONS, work), self._scoring(self.functions, groups):
            pass
        return map(encode_group, groups)

    @contextmanager
    def _scoring(self, sources: Sequence[RewardSource], groups: Sequence[Group]) -> Iterator[None]:
        completions = [list(self._read(group)) for group in groups]
        with ThreadPoolExecutor(len(sources) or 1, "reward") as threads:
            scoring = [threads.submit(source.score, completions) for source in sources]
            yield
        for sample, *scores in zip(samples_of(groups), *(future.result() for future in scoring), strict=True):
            sample.scores = scores

    def _read(self, group: Group) -> Iterator[Completion]:
        prompt_ids = group.prompt_ids.tolist()
        for sample in group.samples:
            ids = sample.completion_ids.tolist()
            sample.completion, gap = decode_completion(self.tokenizer, prompt_ids, ids)
            row = json.loads(group.row_json)  # afresh, since a reward function may change what it is given
            yield Completion(row["prompt"], row["columns"], sample.completion, ids, gap)
