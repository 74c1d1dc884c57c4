"""Samples to protobuf messages and back."""

import numpy as np

from rlhfuse_proto.v1 import samples_pb2
from rlhfuse_services.samples import Group, PerToken, Sample, Score, TokenIds


def decode_ids(data: bytes) -> TokenIds:
    return np.frombuffer(data, "<i4")


def encode_ids(ids: TokenIds | list[int]) -> bytes:
    return np.asarray(ids, "<i4").tobytes()


def decode_floats(data: bytes) -> PerToken:
    return np.frombuffer(data, "<f4")


def encode_floats(values: PerToken) -> bytes:
    return np.asarray(values, "<f4").tobytes()


def encode_group(group: Group) -> samples_pb2.Group:
    return samples_pb2.Group(
        index=group.index,
        prompt_index=group.prompt_index,
        prompt_ids=encode_ids(group.prompt_ids),
        row_json=group.row_json,
        samples=map(_encode_sample, group.samples),
    )


def decode_group(message: samples_pb2.Group) -> Group:
    samples = [_decode_sample(sample) for sample in message.samples]
    return Group(message.index, message.prompt_index, decode_ids(message.prompt_ids), message.row_json, samples)


def _encode_sample(sample: Sample) -> samples_pb2.Sample:
    return samples_pb2.Sample(
        member=sample.member,
        weight_version=sample.weight_version,
        completion_ids=encode_ids(sample.completion_ids),
        logprobs=encode_floats(sample.logprobs),
        stopped=sample.stopped,
        completion=sample.completion,
        scores=[samples_pb2.Score(**vars(score)) for score in sample.scores],
        reference_logprobs=encode_floats(sample.reference_logprobs),
        values=encode_floats(sample.values),
        advantages=encode_floats(sample.advantages),
        returns=encode_floats(sample.returns),
        loss_weight=sample.loss_weight,
    )


def _decode_sample(message: samples_pb2.Sample) -> Sample:
    return Sample(
        member=message.member,
        weight_version=message.weight_version,
        completion_ids=decode_ids(message.completion_ids),
        logprobs=decode_floats(message.logprobs),
        stopped=message.stopped,
        completion=message.completion,
        scores=[
            Score(score.value if score.HasField("value") else None, score.failure, score.input_was_cut)
            for score in message.scores
        ],
        reference_logprobs=decode_floats(message.reference_logprobs),
        values=decode_floats(message.values),
        advantages=decode_floats(message.advantages),
        returns=decode_floats(message.returns),
        loss_weight=message.loss_weight,
    )
