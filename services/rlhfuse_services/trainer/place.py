"""One rank's place in the grid of one model."""

from collections.abc import Callable, Sequence

from torch import nn
from torch.distributed import ProcessGroup

from rlhfuse.planning.grid import Grid, Position
from rlhfuse_services.modeling.pieces import Band, Weight
from rlhfuse_services.trainer.ranks import Ranks


class Place:
    def __init__(self, ranks: Ranks, grid: Grid, *, has_groups: bool) -> None:
        self.ranks, self.grid, self.position = ranks, grid, grid.position(ranks.rank)
        self.is_first, self.is_last = self.position.stage == 0, self.position.stage == grid.stages - 1
        if has_groups:
            ends = (0, grid.stages - 1)
            self.alone = self._group(lambda at: at)
            self.tensor_group = self._group(lambda at: at._replace(slot=0))
            self.data_group = self._group(lambda at: at._replace(replica=0))
            self._both_ends = self._group(lambda at: at._replace(stage=0) if at.stage in ends else at)

    def weight(
        self,
        parameter: nn.Parameter,
        bands: Sequence[Band],
        *,
        is_sliced: bool = False,
        is_tied: bool = False,
        serves_own_heads: bool = False,
    ) -> Weight:
        """`is_sliced` among the ranks that share matrices. A norm that `serves_own_heads` is not, but its use is."""
        on_both_ends, on_all_slots = is_tied and self.grid.stages > 1, not is_sliced and self.grid.tensor > 1
        summed_over = [self._both_ends] if on_both_ends else []
        if serves_own_heads and on_all_slots:
            summed_over.append(self.tensor_group)
        holders = (2 if on_both_ends else 1) * (self.grid.tensor if on_all_slots else 1)
        is_copy = (on_both_ends and self.is_last) or (on_all_slots and self.position.slot > 0)
        return Weight(parameter, bands, holders, is_copy, summed_over)

    def _group(self, key: Callable[[Position], Position]) -> ProcessGroup:
        groups: dict[Position, list[int]] = {}
        for rank in range(self.ranks.count):
            groups.setdefault(key(self.grid.position(rank)), []).append(rank)
        return self.ranks.own_group(groups.values())
