"""Samples that move between two real engines over gRPC, and every way in which their caches can fail to."""

import threading
import tracemalloc
from dataclasses import replace

import pytest
import torch
from google.protobuf.empty_pb2 import Empty

import making
import plain
from decoding import PROMPTS, assert_drawn_from, drain, start
from rlhfuse.errors import JobError
from rlhfuse.planning.work import Activity
from rlhfuse_proto.v1.migration_pb2 import AdoptRequest, CacheChunk
from rlhfuse_proto.v1.migration_pb2_grpc import MigrationStub, add_MigrationServicer_to_server
from rlhfuse_services.generation import decoder
from rlhfuse_services.migration import chunks
from rlhfuse_services.migration.service import MigrationService
from rlhfuse_services.migration.tail import CacheLayout, Lifted, Tail
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.frozen import FrozenModels
from rlhfuse_services.wire.codec import decode_group, encode_group
from rlhfuse_services.wire.server import create_server
from rlhfuse_services.wire.settings import connect, credentials, listen

STAYING = 2  # of the prompts, on the destination


class Pair:
    """A source that is lifted after five tokens, and a destination that is decoding prompts of its own."""

    def __init__(self, path, place, most_samples=256, source_dtype=torch.float32):
        self.path, self.device = path, Device(place)
        self.unmoved = drain(start(path, Device(place))[0])
        self.source, self.source_actor = start(path, source_device := Device(place, source_dtype), most_samples, [])
        self.source.submit([making.group([], i, PROMPTS[i]) for i in range(STAYING, len(PROMPTS))], 1, 0)
        self.destination, self.actor = start(path, self.device, most_samples, PROMPTS[:STAYING])
        engines = [self.source, self.destination]
        self.samples = {(g.index, s.member): s for _ in range(5) for each in engines for g, s in each.advance()}
        self.device.timeline.take()

        self.service, self.server = MigrationService(self.source, source_device, 60), create_server("token")
        self.meddle, honest = lambda stream: stream, self.service.FetchCaches
        self.service.FetchCaches = lambda *call: self.meddle(honest(*call))
        add_MigrationServicer_to_server(self.service, self.server)
        self.address = f"127.0.0.1:{listen(self.server, '127.0.0.1:0')}"
        self.server.start()

    def lift(self):
        with connect(self.address) as channel:
            lifted = map(decode_group, MigrationStub(channel).Lift(Empty(), metadata=credentials()))
            self.tails = [replace(g, prompt_ids=making.group(prompt=PROMPTS[g.index]).prompt_ids) for g in lifted]
        self.moving = sum(len(group.samples) for group in self.tails)
        assert self.source.is_idle
        return self

    def adopt(self, by_cache=True, patience=60, version=0):
        source = self.address if by_cache else ""
        request = AdoptRequest(
            groups=map(encode_group, self.tails), step=1, weight_version=version, cache_source=source
        )
        return MigrationService(self.destination, self.device, patience).Adopt(request, None)

    def finish(self):
        """Returns the tokens that the destination prefilled."""
        rest = drain(self.destination)
        assert not rest.keys() & self.samples.keys()
        self.samples |= rest
        return sum(span.work.units for span in self.device.timeline.take() if span.activity is Activity.PREFILL)

    def assert_as_if_unmoved(self):
        tokens = [{key: s.completion_ids.tolist() for key, s in each.items()} for each in (self.samples, self.unmoved)]
        assert tokens[0] == tokens[1]
        assert_drawn_from(self.samples, plain.load(self.path))


@pytest.fixture
def new_pair(monkeypatch, device):
    monkeypatch.setenv("RLHFUSE_TOKEN", "token")
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 600)  # two tokens or so
    monkeypatch.setattr(decoder, "BURST_TOKENS", 1)  # or a GPU would end every sample before the lift
    pairs = []
    yield lambda path, **options: pairs.append(Pair(path, device.place, **options)) or pairs[-1]
    for pair in pairs:
        pair.server.stop(0)


@pytest.mark.parametrize("by_cache", [True, False])
def test_moved_samples_go_on_as_if_they_had_stayed(new_pair, family_path, by_cache):
    pair = new_pair(family_path).lift()
    receipt = pair.adopt(by_cache)
    so_far = sum(group.part.work.units for group in pair.tails)
    assert pair.finish() == (0 if by_cache else so_far)
    pair.assert_as_if_unmoved()
    token_bytes = 4 * torch.Size(pair.source.cache_layout.block_shape).numel()
    assert receipt.cache_bytes == by_cache * (so_far - len(pair.tails)) * token_bytes  # each prompt once
    assert (receipt.fallbacks, receipt.failure) == (0, "")


def test_the_cache_that_arrives_is_the_one_that_is_used(new_pair, actor_path):
    pair = new_pair(actor_path).lift()
    with torch.inference_mode():
        for tail in pair.service._lifted.tails:
            for layer in (layer for layers in tail.caches for layer in layers):
                layer.zero_()
    assert pair.adopt().fallbacks == 0
    pair.finish()
    with pytest.raises(AssertionError):
        assert_drawn_from(pair.samples, plain.load(actor_path), tolerance=0.05)


def test_groups_that_were_waiting_move_too_and_wait_for_room(new_pair, actor_path):
    pair = new_pair(actor_path, most_samples=3).lift()
    assert {bool(group.samples[0].length) for group in pair.tails} == {True, False}
    assert pair.adopt().fallbacks == 0
    pair.finish()
    pair.assert_as_if_unmoved()


def flipped(chunk):
    return CacheChunk(label=chunk.label, checksum=chunk.checksum, data=bytes([chunk.data[0] ^ 1]) + chunk.data[1:])


@pytest.mark.parametrize(
    ("meddle", "failure", "is_all_lost"),
    [
        (lambda sent: sent[:-1], "cut short", False),
        (lambda sent: [], "cut short", True),
        (lambda sent: [*sent[:-1], flipped(sent[-1])], "damaged", False),
        (lambda sent: [sent[0], *sent], "another step, sample, place", True),
        (lambda sent: sent[::-1], "another step, sample, place", True),
    ],
    ids=["cut short", "empty", "a bit flipped", "a chunk replayed", "out of order"],
)
def test_a_bad_transfer_is_refused_recomputed_and_counted(new_pair, actor_path, meddle, failure, is_all_lost):
    pair = new_pair(actor_path).lift()
    pair.meddle = lambda stream: iter(meddle(list(stream)))
    receipt, lost = pair.adopt(), pair.tails if is_all_lost else pair.tails[-1:]
    assert failure in receipt.failure
    assert receipt.fallbacks == sum(len(group.samples) for group in lost)
    assert pair.finish() == sum(group.part.work.units for group in lost)
    pair.assert_as_if_unmoved()


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        (lambda lifted: lifted._replace(step=0), "another step"),
        (lambda lifted: lifted._replace(weight_version=7), "weight version 7, not 0"),
        (lambda lifted: Lifted([], 0, 0), "holds no cache"),
    ],
    ids=["an earlier step's replayed", "other weights", "released"],
)
def test_a_source_with_the_wrong_caches_is_refused(new_pair, actor_path, change, failure):
    pair = new_pair(actor_path).lift()
    pair.service._lifted = change(pair.service._lifted)
    receipt = pair.adopt()
    assert failure in receipt.failure
    assert (receipt.fallbacks, receipt.cache_bytes) == (pair.moving, 0)
    pair.finish()
    pair.assert_as_if_unmoved()


def test_a_cache_of_other_tokens_or_another_type_is_refused(new_pair, actor_path):
    unlike = new_pair(actor_path, source_dtype=torch.bfloat16).lift()
    assert unlike.adopt().fallbacks == unlike.moving
    pair = new_pair(actor_path).lift()
    pair.tails[0].samples[0].completion_ids = pair.tails[0].samples[0].completion_ids ^ 1
    assert pair.adopt().fallbacks == pair.moving


def test_a_destination_with_other_weights_adopts_nothing(new_pair, actor_path):
    pair = new_pair(actor_path).lift()
    pair.actor.publish(1)
    with pytest.raises(JobError, match="at version 1, and 0 is needed"):
        pair.adopt()


@pytest.mark.parametrize("fate", ["dies", "freezes"])
def test_the_destination_decodes_on_while_a_source_fails_in_mid_transfer(new_pair, actor_path, fate):
    pair, over = new_pair(actor_path).lift(), threading.Event()
    decoded = []

    def fail(stream):
        yield next(stream)
        decoded.append(pair.device.run(drain, pair.destination))
        if fate == "dies":
            pair.server.stop(0)
        over.wait(60)

    pair.meddle = fail
    receipt = pair.adopt(patience=2)
    over.set()
    assert (receipt.fallbacks, receipt.cache_bytes) == (pair.moving, 0)
    assert decoded[0]
    pair.samples |= decoded[0]
    pair.finish()
    pair.assert_as_if_unmoved()


def test_a_cache_over_2_gib_goes_in_small_chunks_and_one_of_64_mib_arrives_intact():
    stamp = chunks.Stamp(1, 0, CacheLayout((2, 2, 8, 128), torch.bfloat16))

    def tail(layers):
        return Tail(making.group(prompt=range(len(layers[0]) + 1)), [layers])

    huge = tail([torch.ones((), dtype=torch.bfloat16).expand((1 << 18) + 1, 2, 8, 128)] * 2)
    tracemalloc.start()
    sizes = [len(chunk.data) for chunk in chunks.send(huge, stamp)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (max(sizes), sum(sizes)) == (1 << 20, (1 << 31) + 8192)
    assert peak < 8 << 20

    large = tail(list(torch.randn(2, 8192, 2, 8, 128).bfloat16()))
    (arrived,) = chunks.receive(chunks.send(large, stamp), large.group, stamp)
    assert all(map(torch.equal, arrived, large.caches[0]))


def test_frozen_models_are_on_the_device_only_for_their_turn(device):
    model, frozen = torch.nn.Linear(3, 2).to(device.place).requires_grad_(False), FrozenModels(device.place)
    inputs = torch.ones(3, device=device.place)
    expected = model(inputs)
    frozen.add(model)
    home = model.weight.data_ptr()
    for _ in range(2):
        assert (model.weight.device.type, model.weight.data_ptr()) == ("cpu", home)
        frozen.bring()
        assert torch.equal(model(inputs), expected)
        visit = model.weight.data_ptr()
        frozen.bring()
        assert model.weight.data_ptr() == visit != home
        frozen.send_home()
