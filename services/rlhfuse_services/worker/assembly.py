"""Builds the services for a worker's roles. Services in one worker share one copy of each model."""

import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import grpc
import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars

from rlhfuse.data.rows import Prompt
from rlhfuse.errors import UserError
from rlhfuse.planning.memory import CACHE_SHARE_OF_FREE_MEMORY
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
from rlhfuse_services.modeling import loading
from rlhfuse_services.modeling.device import Device
from rlhfuse_services.modeling.links import join_rendezvous
from rlhfuse_services.modeling.models import Critic, Policy, TokenModel
from rlhfuse_services.modeling.skeleton import build_skeleton, stored_tensors
from rlhfuse_services.modeling.text import encode_prompt, stop_ids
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

_ACTOR = "spec.models.actor.path"


class Assembly:
    def __init__(self, spec: JobSpec, device: Device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()  # downloads only
        self._spec, self.device = spec, device
        self._whole: dict[str, Copy] = {}
        self._engine: Engine | None = None
        self.cache_bytes = 0
        self._windows: list[int] = []
        self.fingerprints: dict[str, str] = {}
        self.has_async_function = False

    @property
    def context_window(self) -> int:
        """The smallest among the language models that this worker runs; 0 if it runs none."""
        return min(self._windows, default=0)

    def add_services(self, server: grpc.Server, request: StartRequest) -> None:
        roles, trained = {Role(role) for role in request.roles}, {}
        # Rewards first: a mistake in a user's function then shows before the large models load.
        add_RewardServicer_to_server(self._reward_service(roles, request.data_columns), server)
        if Role.TRAINER in roles:
            trainer, exporter = self._trainer(request), Exporter(self._spec, self._tokenizer)
            add_TrainerServicer_to_server(TrainerService(trainer, exporter, self.device, self._make_room), server)
            trained = {name: learner.weights for name, learner in trainer.learners.items()}
            self._vocabulary = trained["actor"].model.config.vocab_size
        self.free_bytes = self.device.free_bytes()  # vLLM gives back what it takes whenever there is other work
        if Role.GENERATION in roles:  # last, as its cache takes a share of the memory that is left
            self._engine = engine = self._vllm_engine(roles) if self._spec.uses_vllm else self._torch_engine()
            add_GenerationServicer_to_server(GenerationService(engine, self.device), server)
            patience = self._spec.workers.health_deadline_seconds
            add_MigrationServicer_to_server(MigrationService(engine, self.device, patience), server)
        copies = {model: self._whole[model] for model in copies_to_refresh(roles, self._spec)}
        broadcasts = dict(self._broadcasts(request, trained))
        add_WeightsServicer_to_server(WeightsService(self.device, trained, copies, broadcasts), server)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        ids = encode_prompt(self._tokenizer, prompt)
        if not ids:
            raise ValueError("the prompt has no tokens")
        if max(ids) >= self._vocabulary:
            raise ValueError(f"the tokenizer gives the id {max(ids)}, for which the actor has no embedding")
        return ids

    def _trainer(self, request: StartRequest) -> Trainer:
        workers = self._spec.workers
        ranks = Ranks(self.device, request.rank, workers.trainer.ranks)
        if workers.trainer.has_process_group:
            ranks.join(self._store(request, "trainers"), workers.call_deadline_seconds)
        shared = (self._actor, self._critic) if workers.trainer.shares_weights else ()
        return Trainer(self._spec, ranks, {weights.name: weights for weights in shared if weights})

    def _torch_engine(self) -> Engine:
        engine = TorchEngine(self._actor, stop_ids(self._actor.model.module, self._tokenizer), self._spec)
        self.cache_bytes = int(self.device.free_bytes() * CACHE_SHARE_OF_FREE_MEMORY)
        return engine

    def _vllm_engine(self, roles: Collection[Role]) -> Engine:
        if not find_spec("vllm"):
            raise UserError("spec.workers.generation.engine: vllm needs rlhfuse's [vllm] extra")
        spec, skeleton = self._spec, build_skeleton(self._spec, "actor")
        if "actor" not in self._whole:
            stored = (tensor for _, tensor in stored_tensors(skeleton, spec, "actor"))
            self.fingerprints["spec.models.actor"] = loading.fingerprint(stored)
        has_other_work = Role.TRAINER in roles or runs_scoring_models(roles, spec)
        engine = VllmEngine(skeleton, stop_ids(skeleton, self._tokenizer), spec, self.device, sleeps=has_other_work)
        self._whole["actor"], self.cache_bytes = engine.weights, engine.cache_bytes
        self._windows.append(engine.window)
        return engine

    def _make_room(self) -> None:
        if self._engine:
            self._engine.make_room()

    def _broadcasts(
        self, request: StartRequest, trained: Mapping[str, Versioned[TokenModel]]
    ) -> Iterator[tuple[str, Broadcast]]:
        for model in self._spec.trained:
            for route in routes(self._spec, model):
                if request.rank in route.members and is_broadcast(self._spec, route):
                    store, own = (
                        self._store(request, f"{model}/{route.holders[0]}"),
                        trained[model].pieces(0) if trained else [],
                    )
                    yield (
                        model,
                        Broadcast(
                            store, route, request.rank, own, self.device, self._spec.workers.call_deadline_seconds
                        ),
                    )

    def _store(self, request: StartRequest, topic: str) -> torch.distributed.Store:
        seconds = self._spec.workers.call_deadline_seconds
        return join_rendezvous(request.rendezvous_host, request.rendezvous_port, topic, seconds)

    @cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self._spec.models.actor.path, _ACTOR)

    @cached_property
    def _actor(self) -> Versioned[Policy]:
        policy = loading.load_policy(self._spec.models.actor.path, _ACTOR, self.device, self._spec.sampling)
        self._admit("actor", policy, self._spec.models.actor.path, _ACTOR)
        self._whole["actor"] = actor = Versioned("actor", policy)
        return actor

    @cached_property
    def _critic(self) -> Versioned[Critic] | None:
        if not self._spec.critic:
            return None
        path, field = self._spec.critic.path, self._spec.path_field("critic")
        model = loading.load_critic(path, field, self.device, self._spec.training.seed)
        self._admit("critic", model, path, field)
        self._whole["critic"] = critic = Versioned("critic", model)
        return critic

    def _reference(self) -> Policy | None:
        if not self._spec.reference:
            return None
        path, field = self._spec.reference.path, self._spec.path_field("reference")
        policy = loading.load_policy(path, field, self.device, self._spec.sampling)
        self._admit("reference", policy, path, field)
        self._park(loading.freeze(policy).module)
        return policy

    def _admit(self, role: str, model: TokenModel, path: str, field: str) -> None:
        """Every language model reads the actor's token ids."""
        self.fingerprints[f"spec.models.{role}"] = loading.fingerprint(model.module.parameters())
        self._windows.append(model.config.max_position_embeddings)
        actor = self._spec.models.actor.path
        if path == actor:
            return
        theirs = loading.load_tokenizer(path, field).get_vocab()
        if not self._tokenizer.get_vocab().items() <= theirs.items():
            raise UserError(f"{field}: {path} reads the actor's token ids, and its tokenizer is not the actor's")
        if model.config.vocab_size < (needed := transformers.AutoConfig.from_pretrained(actor).vocab_size):
            raise UserError(f"{field}: {path} has {model.config.vocab_size} embeddings; the actor samples {needed} ids")

    def _reward_service(self, roles: Collection[Role], columns: Collection[str]) -> RewardService:
        spec, device = self._spec, self.device
        budget = device.token_budget(spec.training.micro_batch_tokens)
        wanted = spec.reward_functions if Role.REWARD in roles else {}
        functions = [PythonRewardSource(reward, f"spec.rewards[{index}]", columns) for index, reward in wanted.items()]
        self.has_async_function = any(function.is_async for function in functions)
        if not runs_scoring_models(roles, spec):
            return RewardService(functions, [], None, None, self._tokenizer, device, budget, self._make_room)
        models = []
        for index, reward in spec.reward_models.items():
            models.append(model := ModelRewardSource(reward, field := f"spec.rewards[{index}]", device, budget))
            self.fingerprints[field] = model.fingerprint
            self._park(model.module)
        return RewardService(
            functions, models, self._reference(), self._critic, self._tokenizer, device, budget, self._make_room
        )

    def _park(self, frozen: torch.nn.Module) -> None:
        if self.device.is_gpu:
            self.device.frozen.add(frozen)
