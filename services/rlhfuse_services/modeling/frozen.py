"""A worker's frozen models. They wait in host memory, and are on the device only for their turn.

They come on a stream of their own, so that a layer runs while the later ones are still on their way.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhfuse_services.modeling.out_of_memory import SCORE_ELSEWHERE, if_out_of_memory


@dataclass
class _Shipment:
    homes: list[tuple[nn.Parameter, Tensor]]
    arrival: Any = None
    """The event that ends its copies, until the device's own stream has been told to wait for it."""


class FrozenModels:
    def __init__(self, place: torch.device) -> None:
        self._place, self._streams = place, torch.get_device_module(place)
        self._layers: list[_Shipment] = []
        self._rest = _Shipment([])
        self._is_present = False

    def add(self, module: nn.Module) -> None:
        self.send_home()
        uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
        left = dict.fromkeys(uses)
        for layer in module.modules():
            if isinstance(layer, GradientCheckpointingLayer):  # what transformers' layers derive from
                own = [parameter for parameter in layer.parameters() if uses[parameter] == 1 and parameter in left]
                self._layers.append(_Shipment(self._house(own)))
                layer.register_forward_pre_hook(partial(self._wait_for, self._layers[-1]))
                for parameter in own:
                    del left[parameter]
        self._rest.homes += self._house(left)

    @if_out_of_memory("for the reference and the reward models", SCORE_ELSEWHERE)
    def bring(self) -> None:
        """They stay until other work needs the room, so a worker that only scores copies them once."""
        if self._is_present:
            return
        shipments = [self._rest, *self._layers]
        # Allocated on the device's own stream, whose freed blocks they can reuse once its queued work has ended.
        for parameter, home in (pair for shipment in shipments for pair in shipment.homes):
            parameter.data = torch.empty_like(home, device=self._place)
        self._copies.wait_stream(self._streams.current_stream(self._place))
        with self._streams.stream(self._copies):
            for shipment in shipments:
                for parameter, home in shipment.homes:
                    parameter.data.copy_(home, non_blocking=True)
                shipment.arrival = self._copies.record_event()
        self._is_present = True
        self._wait_for(self._rest)  # a model may read these anywhere

    def send_home(self) -> None:
        """Nothing is copied back, as they never change."""
        for shipment in [self._rest, *self._layers]:
            self._wait_for(shipment)  # or a late copy would land in memory that has gone to other work
            for parameter, home in shipment.homes:
                parameter.data = home
        self._is_present = False

    @cached_property
    def _copies(self) -> Any:
        return self._streams.Stream(self._place)

    def _house(self, parameters: Iterable[nn.Parameter]) -> list[tuple[nn.Parameter, Tensor]]:
        homes = []
        for parameter in parameters:
            home = torch.empty_like(parameter.data, device="cpu", pin_memory=self._place.type == "cuda")
            parameter.data = home.copy_(parameter.data)
            homes.append((parameter, home))
        return homes

    def _wait_for(self, shipment: _Shipment, *_: Any) -> None:
        """The device waits; the host goes on."""
        if shipment.arrival is not None:
            self._streams.current_stream(self._place).wait_event(shipment.arrival)
            shipment.arrival = None
