"""Has a worker score samples, and adds the results to them. Models and functions may answer in either order."""

from collections.abc import Sequence

from rlhfuse.planning.work import Activity
from rlhfuse.spec.job import JobSpec
from rlhfuse_services.samples import Group, Score, samples_of
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.peer import Peer


async def score(worker: Peer, activity: Activity, groups: Sequence[Group], spec: JobSpec) -> None:
    by_models = activity is Activity.SCORE
    method = worker.reward.RunModels if by_models else worker.reward.CallFunctions
    answers = [decode_group(message) async for message in worker.stream(method, map(encode_group, groups))]
    for sample, answer in zip(samples_of(groups), samples_of(answers), strict=True):
        sample.completion, sample.scores = answer.completion, sample.scores or [Score()] * len(spec.rewards)
        for place, given in zip(spec.reward_models if by_models else spec.reward_functions, answer.scores, strict=True):
            sample.scores[place] = given
        if by_models:
            sample.reference_logprobs, sample.values = answer.reference_logprobs, answer.values
