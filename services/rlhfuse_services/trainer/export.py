"""Writes a checkpoint's actor for `from_pretrained`, one file at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from rlhfuse.spec.job import JobSpec
from rlhfuse_services.modeling.pieces import Piece
from rlhfuse_services.modeling.skeleton import build_skeleton
from rlhfuse_services.trainer import checkpoint

_ACTOR = "actor/weights/"
_FILE_BYTES = 5_000_000_000


class Exporter:
    def __init__(self, spec: JobSpec, tokenizer: Any) -> None:
        """Reads the small files now: days later, their source may be gone."""
        skeleton = build_skeleton(spec, "actor")
        self._config, self._generation_config, self._tokenizer = skeleton.config, skeleton.generation_config, tokenizer
        self._config.architectures = [type(skeleton).__name__]

    def export(self, source: Path, folder: Path) -> None:
        shapes = {n.removeprefix(_ACTOR): s for n, s in checkpoint.shapes(source).items() if n.startswith(_ACTOR)}
        split = split_state_dict_into_shards_factory(
            dict(sorted(shapes.items())),
            get_storage_size=lambda shape: shape.numel() * torch.float32.itemsize,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=_FILE_BYTES,
        )
        self._config.save_pretrained(folder)
        for file, names in split.filename_to_tensors.items():
            tensors = {name: torch.empty(shapes[name]) for name in names}
            checkpoint.load([Piece(_ACTOR + n, t.shape, 0, 0, t.view(len(t), -1)) for n, t in tensors.items()], source)
            save_file(tensors, folder / file, metadata={"format": "pt"})
            del tensors
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
        # transformers loads generation configs that `save_pretrained` then refuses, which would lose the model.
        self._generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])
        self._tokenizer.save_pretrained(folder)
