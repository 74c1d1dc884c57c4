"""The contract of a trainer back end: on any layout and schedule, an update is that of plain transformers."""

import math
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cuda_stand_ins
import making
import plain
import pretend_gpu
import tiny
from rlhfuse.planning.costs import Costs, Hardware
from rlhfuse.planning.pipelines import plan_update
from rlhfuse.preflight import check_models
from rlhfuse.scheduling.replay import need_of, replay, tasks_of
from rlhfuse.scheduling.search import search
from rlhfuse_services.modeling import linear, transformers_stage
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.links import join_rendezvous, open_rendezvous
from rlhfuse_services.samples import parts_by_model
from rlhfuse_services.trainer import ranks as ranks_module
from rlhfuse_services.trainer.executor import StageRun
from rlhfuse_services.trainer.trainer import Trainer

LENGTHS = [(1, (3, 1)), (17, (14, 1, 9)), (3, (6,)), (5, (2, 2)), (9, (12, 11)), (2, (1,)), (4, (7, 3, 5))]
TOKENS = sum(sum(lengths) for _, lengths in LENGTHS)
ROWS = TOKENS + sum(prompt - 1 for prompt, _ in LENGTHS)  # each prompt once
ADAM = {"optimizer": "adamw", "learningRate": 1e-2, "adamEpsilon": 1e-3, "weightDecay": 0.1, "maxGradNorm": 0.5}
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "rlhfuse_services.trainer.trainer",
        "transformers.models.llama.modeling_llama",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "rlhfuse_services.trainer.megatron.backend",
    ]
)


def ppo(actor, critic, trainer, budget=12, **changes):
    return making.spec(
        actor,
        algorithm={"name": "ppo", "klCoefficient": 0, "valueClipRange": 1e3, "clipRange": 0.9, "clipRangeHigh": 1e3},
        models={"critic": {"path": critic}},
        training=ADAM | {"microBatchTokens": budget},
        sampling={"maxNewTokens": 16},
        workers={"trainer": trainer},
        **changes,
    )


def groups_for(spec):
    draws, actor = np.random.default_rng(0), plain.load(spec.models.actor.path)

    def sample(prompt, member, length):
        ids = draws.integers(tiny.VOCABULARY, size=length)
        targets = {name: tuple(draws.normal(size=length)) for name in ("advantages", "returns", "values")}
        if length == 2:  # so the actor has other micro-batches than the critic
            targets["advantages"] = (0, 0)
        return making.sample(ids, member, logprobs=tuple(plain.logprobs(actor, prompt, ids).tolist()), **targets)

    prompts = [draws.integers(tiny.VOCABULARY, size=length) for length, _ in LENGTHS]
    return [
        making.group([sample(prompt, *each) for each in enumerate(lengths)], index, prompt)
        for index, (prompt, (_, lengths)) in enumerate(zip(prompts, LENGTHS, strict=True))
    ]


def shuffled(problem, seed=0, keeps_order=True):
    """A valid schedule that no search would choose."""
    draws, left, done, order = random.Random(seed), list(tasks_of(problem)), {None}, []

    def is_ready(task):
        is_next = not (keeps_order and task.microbatch) or task._replace(microbatch=task.microbatch - 1) in done
        return is_next and need_of(problem, task)[0] in done

    while left:
        order.append(draws.choice([task for task in left if is_ready(task)]))
        left.remove(order[-1])
        done.add(order[-1])
    return replay(problem, order)


def programs_for(spec, groups, order=None):
    costs = Costs.estimated(check_models(spec, []), Hardware.typical(1e9, 4, False, False), 0)
    plan = plan_update(spec, costs, parts_by_model(groups, spec), math.inf, order or partial(search, seconds=0))
    return list(plan.programs())


def on_ranks(spec, work, *arguments):
    """Calls `work` with each rank's trainer, in a process of its own."""
    count, rendezvous = spec.workers.trainer.ranks, open_rendezvous("127.0.0.1")
    with ProcessPoolExecutor(count, _PROCESSES) as pool:
        calls = [pool.submit(_as_rank, spec, rank, rendezvous.port, work, arguments) for rank in range(count)]
        failures = [error for call in calls if (error := call.exception())]
        if failures:
            raise ExceptionGroup("ranks failed", failures)
        return [call.result() for call in calls]


def _as_rank(spec, rank, port, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks_module._MOST_PENDING_SENDS = 0  # a send then blocks until it is received, as NCCL's may
    if spec.workers.trainer.uses_megatron:
        cuda_stand_ins.for_distributed_optimizer()
    ranks = ranks_module.Ranks(Device(torch.device("cpu")), rank, spec.workers.trainer.ranks)
    ranks.join(join_rendezvous("127.0.0.1", port, "test", 40), deadline_seconds=40)
    try:
        return work(Trainer(spec, ranks, {}), rank, *arguments)
    finally:
        torch.distributed.destroy_process_group()


def _copied(pieces):
    return [piece._replace(values=piece.values.numpy().copy()) for piece in pieces]


def update(trainer, rank, groups, programs, load_from=None, save_to=None):
    """Returns the summed gradients that this rank's optimizers were given, their norms, and its new weights."""
    gradients = {name: [] for name in trainer.learners}
    for name, learner in trainer.learners.items():

        def record(*_, shares=learner._updater.shares, into=gradients[name]):
            into += _copied(piece for s in shares for piece in s.weight.pieces_of(s.values.grad, s.start))

        learner._updater.optimizer.register_step_pre_hook(record)
    if load_from:
        trainer.load_checkpoint(load_from)
        trainer.learners["actor"].weights.is_changing = True
    totals = trainer.accumulate(groups, programs[rank])
    norms = trainer.apply(TOKENS, 1)
    if save_to:
        trainer.save_checkpoint(save_to)
    stages = {name: learner.weights.model.stage for name, learner in trainer.learners.items()}
    weights = {name: _copied(p for weight in stage.weights for p in weight.pieces()) for name, stage in stages.items()}
    return gradients, weights, norms, totals


class Oracle:
    def __init__(self, spec):
        self.plain = plain.Trainer(spec)
        self.models = {"actor": self.plain.actor, "critic": self.plain.critic}

    def update(self, groups):
        samples = [
            {"prompt_ids": group.prompt_ids, "completion_ids": sample.completion_ids}
            | {"old": torch.tensor(sample.logprobs), "old_values": torch.tensor(sample.values)}
            | {"advantages": torch.tensor(sample.advantages), "returns": torch.tensor(sample.returns)}
            for group in groups
            for sample in group.samples
        ]
        self.policy_loss = self.plain._update(self.plain.actor, list(map(self.plain._policy_loss, samples)), 1)
        self.value_loss = self.plain._update(self.plain.critic, list(map(self.plain._value_loss, samples)), 1)

    def check(self, results):
        """Every piece that any rank holds is right, and between them the pieces cover the model."""
        for name, model in self.models.items():
            parameters = dict(model.named_parameters())
            for kind, read in enumerate([lambda parameter: parameter.grad, lambda parameter: parameter.detach()]):
                unseen = {key: torch.ones_like(parameter) for key, parameter in parameters.items()}
                for piece in (piece for result in results for piece in result[kind][name]):
                    found, expected = torch.tensor(piece.values), piece.within(read(parameters[piece.name]))
                    torch.testing.assert_close(
                        found, expected, atol=2e-5 if kind else 2e-6, rtol=0, msg=lambda m, p=piece: f"{p.name}: {m}"
                    )
                    piece.within(unseen[piece.name]).zero_()
                assert [key for key, marks in unseen.items() if marks.any()] == []
        assert all(norms == results[0][2] for _, _, norms, _ in results)
        assert min(results[0][2].values()) > ADAM["maxGradNorm"]  # so the norm, too, has shaped the gradients
        for loss in ("policy_loss", "value_loss"):
            assert math.isclose(sum(getattr(r[3], loss) for r in results) / TOKENS, getattr(self, loss), abs_tol=1e-4)


def assert_update_is_plain(spec, order=None, work=update):
    groups, oracle = groups_for(spec), Oracle(spec)
    oracle.update(groups)
    oracle.check(on_ranks(spec, work, groups, programs_for(spec, groups, order)))


def assert_resumes_under_other_layouts(specs, folder):
    """Each layout takes one update, from the checkpoint of the one before."""
    groups, oracle = groups_for(specs[0]), Oracle(specs[0])
    for number, spec in enumerate(specs):
        oracle.update(groups)
        folders = folder / str(number - 1) if number else None, folder / str(number)
        oracle.check(on_ranks(spec, update, groups, programs_for(spec, groups), *folders))


def count_products(trainer, rank, groups, programs):
    """The arithmetic of the critic's linear layers, by phase."""
    linear.HAS_ONEDNN, run, counts = False, StageRun.run, {}

    def counted(self, index, phase, received):
        with FlopCounterMode(display=False) as counter:
            result = run(self, index, phase, received)
        products = counter.get_flop_counts().get("Global", {})
        if self._name == "critic":
            counts[phase] = counts.get(phase, 0) + sum(
                products.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)
            )
        return result

    StageRun.run = counted
    trainer.accumulate(groups, programs[rank])
    return counts


def update_with_no_room(trainer, rank, groups, programs):
    """Takes a GPU's decisions on memory. Every other rank has none to spare, and must checkpoint."""
    pretend_gpu.install(pytest.MonkeyPatch())
    Device.free_bytes = lambda _: (rank % 2) << 40
    calls, checkpointed = [], transformers_stage.checkpointed
    transformers_stage.checkpointed = lambda *args, **options: calls.append(1) or checkpointed(*args, **options)
    result = update(trainer, rank, groups, programs)
    assert bool(calls) == (rank % 2 == 0)
    return result


def held(trainer, _):
    return {
        name: sum(p.numel() for p in each.weights.model.module.parameters() if not p.is_meta)
        for name, each in trainer.learners.items()
    }


def moments(trainer, _):
    return sum(state["exp_avg"].numel() for state in trainer.learners["actor"]._updater.optimizer.state.values())
