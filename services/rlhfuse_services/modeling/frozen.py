"""A worker's frozen models. They wait in host memory, and are on the device only for their turn."""

import torch
from torch import Tensor


class FrozenModels:
    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._homes: list[tuple[Tensor, Tensor]] = []
        self._is_present = False

    def add(self, module: torch.nn.Module) -> None:
        self.send_home()
        for parameter in module.parameters():
            home = torch.empty_like(parameter.data, device="cpu", pin_memory=self._place.type == "cuda")
            parameter.data = home.copy_(parameter.data)
            self._homes.append((parameter, home))

    def bring(self) -> None:
        """They stay until other work needs the room, so a worker that only scores copies them once."""
        if not self._is_present:
            for parameter, home in self._homes:
                parameter.data = home.to(self._place, non_blocking=True, copy=True)
            self._is_present = True

    def send_home(self) -> None:
        """Nothing is copied back, as they never change."""
        for parameter, home in self._homes:
            parameter.data = home
        self._is_present = False
