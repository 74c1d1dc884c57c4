"""Builds the services for a worker's roles. Services in one worker share one copy of each model."""

import sys
from collections.abc import Collection, Iterator, Mapping
from importlib.util import find_spec

import grpc
import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars

from rlhfuse.errors import UserError
from rlhfuse.planning.memory import cache_share
from rlhfuse.planning.topology import Role, copies_to_refresh, runs_scoring_models
from rlhfuse.planning.weight_routes import is_broadcast, routes
from rlhfuse.spec.job import JobSpec
from rlhfuse_proto.v1.generation_pb2_grpc import add_GenerationServicer_to_server
from rlhfuse_proto.v1.migration_pb2_grpc import add_MigrationServicer_to_server
from rlhfuse_proto.v1.reward_pb2_grpc import add_RewardServicer_to_server
from rlhfuse_proto.v1.trainer_pb2_grpc import add_TrainerServicer_to_server
from rlhfuse_proto.v1.weights_pb2_grpc import add_WeightsServicer_to_server
from rlhfuse_proto.v1.worker_pb2 import StartRequest
from rlhfuse_services.generation.engine import Engine
from rlhfuse_services.generation.service import GenerationService
from rlhfuse_services.generation.torch_engine import TorchEngine
from rlhfuse_services.generation.vllm.engine import VllmEngine
from rlhfuse_services.migration.service import MigrationService
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.links import join_rendezvous
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.modeling.skeleton import build_skeleton, stored_tensors, tied_as_stored
from rlhfuse_services.modeling.text import stop_ids
from rlhfuse_services.reward.model_reward import ModelRewardSource
from rlhfuse_services.reward.python_reward import PythonRewardSource
from rlhfuse_services.reward.service import RewardService
from rlhfuse_services.trainer.export import Exporter
from rlhfuse_services.trainer.ranks import Ranks
from rlhfuse_services.trainer.service import TrainerService
from rlhfuse_services.trainer.trainer import Trainer
from rlhfuse_services.weights.broadcast import Broadcast
from rlhfuse_services.weights.service import WeightsService
from rlhfuse_services.weights.versioned import Copy, Versioned
from rlhfuse_services.worker.models import WholeModels

Trained = Mapping[str, Versioned[TokenModel]]


class Assembly:
    def __init__(self, spec: JobSpec, device: Device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()  # downloads only
        self._spec, self.device, self.models = spec, device, WholeModels(spec, device)
        self._engine: Engine | None = None
        self._copies: dict[str, Copy] = {}
        self.cache_bytes = self.activation_bytes = 0
        self.has_async_function = False

    def add_services(self, server: grpc.Server, request: StartRequest) -> None:
        roles = {Role(role) for role in request.roles}
        # Rewards first: a mistake in a user's function then shows before the large models load.
        add_RewardServicer_to_server(self._reward_service(roles, request.data_columns), server)
        trained = self._add_trainer(server, request) if Role.TRAINER in roles else {}
        if Role.GENERATION in roles and not self._spec.uses_vllm:
            self._add_generation(server, self._torch_engine())
        gradient_bytes = sum(w.local(w.parameter).nbytes for each in trained.values() for w in each.model.stage.weights)
        self.activation_bytes = max(0, self.device.free_bytes() - gradient_bytes) // 2
        if Role.GENERATION in roles and self._spec.uses_vllm:  # last: it takes what is left, and gives it back asleep
            self._add_generation(server, self._vllm_engine(roles, gradient_bytes))
        copies = {model: self._copies[model] for model in copies_to_refresh(roles, self._spec)}
        broadcasts = dict(self._broadcasts(request, trained))
        add_WeightsServicer_to_server(WeightsService(self.device, trained, copies, broadcasts), server)

    def _reward_service(self, roles: Collection[Role], columns: Collection[str]) -> RewardService:
        spec, device, models = self._spec, self.device, self.models
        budget = device.token_budget(spec.training.micro_batch_tokens)
        wanted = spec.reward_functions if Role.REWARD in roles else {}
        functions = [PythonRewardSource(reward, f"spec.rewards[{index}]", columns) for index, reward in wanted.items()]
        self.has_async_function = any(function.is_async for function in functions)
        if not runs_scoring_models(roles, spec):
            return RewardService(functions, [], None, None, models.tokenizer, device, budget, self._make_room)
        judges = []
        for index, reward in spec.reward_models.items():
            judges.append(judge := ModelRewardSource(reward, field := f"spec.rewards[{index}]", device, budget))
            models.fingerprints[field] = judge.fingerprint
            models.park(judge.module)
        reference, critic = models.reference, models.critic
        if critic:
            self._copies["critic"] = critic
        return RewardService(functions, judges, reference, critic, models.tokenizer, device, budget, self._make_room)

    def _add_trainer(self, server: grpc.Server, request: StartRequest) -> Trained:
        workers = self._spec.workers
        ranks = Ranks(self.device, request.rank, workers.trainer.ranks)
        if workers.trainer.has_process_group:
            ranks.join(self._store(request, "trainers"), workers.call_deadline_seconds)
        shared = (self.models.actor, self.models.critic) if workers.trainer.shares_weights else ()
        trainer = Trainer(self._spec, ranks, {weights.name: weights for weights in shared if weights})
        exporter = Exporter(self._spec, self.models.tokenizer)
        add_TrainerServicer_to_server(TrainerService(trainer, exporter, self.device, self._make_room), server)
        return {name: learner.weights for name, learner in trainer.learners.items()}

    def _add_generation(self, server: grpc.Server, engine: Engine) -> None:
        self._engine, patience = engine, self._spec.workers.health_deadline_seconds
        add_GenerationServicer_to_server(GenerationService(engine, self.device), server)
        add_MigrationServicer_to_server(MigrationService(engine, self.device, patience), server)

    def _torch_engine(self) -> Engine:
        self._copies["actor"] = actor = self.models.actor
        self.cache_bytes = int(self.device.free_bytes() * cache_share(self._spec))
        return TorchEngine(actor, stop_ids(actor.model.module, self.models.tokenizer), self._spec)

    def _vllm_engine(self, roles: Collection[Role], gradient_bytes: int) -> Engine:
        if not find_spec("vllm"):
            raise UserError("spec.workers.generation.engine: vllm needs rlhfuse's [vllm] extra")
        spec, skeleton = self._spec, tied_as_stored(build_skeleton(self._spec, "actor"), self._spec)
        stored = (tensor for _, tensor in stored_tensors(skeleton, spec, "actor"))
        self.models.note("actor", stored, skeleton.config.max_position_embeddings)
        spared_bytes = gradient_bytes * (spec.takes_early_gradients and spec.sampling_rounds > 1)  # of earlier rounds
        has_other_work = Role.TRAINER in roles or runs_scoring_models(roles, spec)
        engine = VllmEngine(
            skeleton,
            stop_ids(skeleton, self.models.tokenizer),
            spec,
            self.device,
            sleeps=has_other_work,
            spared_bytes=spared_bytes,
        )
        self._copies["actor"], self.cache_bytes = engine.weights, engine.cache_bytes
        self.models.windows.append(engine.window)
        return engine

    def _make_room(self) -> None:
        if self._engine:
            self._engine.make_room()

    def _broadcasts(self, request: StartRequest, trained: Trained) -> Iterator[tuple[str, Broadcast]]:
        seconds = self._spec.workers.call_deadline_seconds
        for model in self._spec.trained:
            for route in routes(self._spec, model):
                if request.rank in route.members and is_broadcast(self._spec, route):
                    store = self._store(request, f"{model}/{route.holders[0]}")
                    own = trained[model].pieces(0) if trained else []
                    yield model, Broadcast(store, route, request.rank, own, self.device, seconds)

    def _store(self, request: StartRequest, topic: str) -> torch.distributed.Store:
        seconds = self._spec.workers.call_deadline_seconds
        return join_rendezvous(request.rendezvous_host, request.rendezvous_port, topic, seconds)
