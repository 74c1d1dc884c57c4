"""What a manifest leaves to its machines, and the routes of weights."""

import pytest

import making
from rlhfuse.planning.costs import Hardware
from rlhfuse.planning.settling import Machine, settled
from rlhfuse.planning.sizes import JobSizes
from rlhfuse.planning.weight_routes import Route, is_broadcast, routes

SMALL = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4}
GPU, CPU = Hardware.typical(80e9, 2, True, False), Hardware.typical(80e9, 4, False, False)
OWN_GPUS = [Machine(GPU, "a", True), Machine(GPU, "b", True)]


@pytest.mark.parametrize(
    ("machines", "config", "changes", "expected"),
    [
        (OWN_GPUS, {}, {}, ("vllm", "broadcast")),
        (
            OWN_GPUS,
            {},
            {"workers": {"trainer": {"replicas": 2}, "generation": {"engine": "torch"}, "weightSync": "grpc"}},
            ("torch", "grpc"),
        ),
        (OWN_GPUS, {}, {"sampling": {"temperature": 3}}, (None, "broadcast")),
        (OWN_GPUS, {"use_sliding_window": True}, {}, (None, "broadcast")),
        (OWN_GPUS, {"model_type": "qwen2", "head_dim": 128}, {}, (None, "broadcast")),
        (OWN_GPUS, {"head_dim": 8}, {}, (None, "broadcast")),
        ([OWN_GPUS[0], Machine(GPU, "b", False)], {}, {}, (None, "broadcast")),
        ([Machine(GPU, "a", True)] * 2, {}, {}, (None, "broadcast")),
        ([Machine(CPU, "", True)] * 2, {}, {"workers": {"generation": {"replicas": 1}}}, (None, None)),
        (OWN_GPUS, {}, {"workers": {"generation": {"replicas": 1}}}, ("vllm", "broadcast")),
    ],
)
def test_the_engine_and_the_way_of_weights_follow_the_machines(machines, config, changes, expected):
    spec = making.spec(**{"workers": {"trainer": {"replicas": 2}}} | changes)
    workers = settled(spec, JobSizes.of(spec, {"org/actor": SMALL | config}), machines).workers
    assert (workers.generation.engine, workers.weight_sync) == expected


def routes_of(model="actor", **workers):
    spec = making.spec(algorithm={"name": "ppo"}, workers=workers)
    return [(list(route.holders), route.receivers, is_broadcast(spec, route)) for route in routes(spec, model)]


def test_one_broadcast_serves_all_dedicated_workers_and_calls_spread_over_replicas():
    workers = {"trainer": {"replicas": 4, "pipelineParallel": 2}, "generation": {"replicas": 3}}
    assert routes_of(**workers, weightSync="broadcast") == [([0, 1], [4, 5, 6], True)]
    assert routes_of(**workers) == [([0, 1], [4, 6], False), ([2, 3], [5], False)]
    assert routes_of("critic", **workers, weightSync="broadcast") == [
        ([0, 1], [0, 1, 4, 5, 6], True),
        ([2, 3], [2, 3], True),
    ]


def test_weights_do_not_leave_a_worker_that_has_them():
    workers = {"trainer": {"replicas": 2}, "weightSync": "broadcast"}
    assert routes_of(**workers) == []
    assert routes_of(**workers, generation={"engine": "vllm"}) == [([0], [0], False), ([1], [1], False)]
    assert Route(range(2), [1, 5]).members == [0, 1, 5]
