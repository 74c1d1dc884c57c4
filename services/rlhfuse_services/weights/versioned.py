"""A trained model with the version of its weights: the number of steps that they have been trained for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from rlhfuse.errors import JobError
from rlhfuse_proto.v1.weights_pb2 import WeightChunk
from rlhfuse_services.modeling.models import TokenModel
from rlhfuse_services.wire.codec import decode_floats, encode_floats

Model = TypeVar("Model", bound=TokenModel, covariant=True)

CHUNK_ELEMENTS = 1 << 18


@dataclass
class Versioned(Generic[Model]):
    name: str
    model: Model
    version: int = 0
    is_changing: bool = False
    """The weights have begun to move on from `version`, and are not yet any other."""

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.module.parameters())

    def at(self, version: int) -> Model:
        if self.is_changing or version != self.version:
            state = "partly updated from" if self.is_changing else "at"
            raise JobError(f"the {self.name}'s weights are {state} version {self.version}, and {version} is needed")
        return self.model

    def publish(self, version: int) -> None:
        self.version, self.is_changing = version, False

    def send(self, version: int) -> Iterator[WeightChunk]:
        """A tied weight goes once."""
        for name, parameter in self.at(version).module.named_parameters():
            for index, chunk in enumerate(parameter.detach().view(-1).split(CHUNK_ELEMENTS)):
                yield WeightChunk(name=name, offset=index * CHUNK_ELEMENTS, data=encode_floats(chunk.cpu().numpy()))

    def receive(self, chunks: Iterable[WeightChunk], version: int) -> None:
        """Writes in place, so it needs no second copy. After a failure the model is unusable until a whole transfer."""
        targets = {name: parameter.detach().view(-1) for name, parameter in self.model.module.named_parameters()}
        filled = dict.fromkeys(targets, 0)
        for chunk in chunks:
            values = decode_floats(chunk.data)
            end = chunk.offset + len(values)
            if filled.get(chunk.name) != chunk.offset or end > len(targets[chunk.name]):
                raise JobError(f"the {self.name}'s weights have no place for {chunk.name}[{chunk.offset}:{end}]")
            self.is_changing = True
            targets[chunk.name][chunk.offset : end].copy_(torch.tensor(values))
            filled[chunk.name] = end
        if lacking := [name for name, target in targets.items() if filled[name] < len(target)]:
            raise JobError(f"version {version} of the {self.name}'s weights came without {', '.join(lacking[:5])}")
        self.publish(version)
