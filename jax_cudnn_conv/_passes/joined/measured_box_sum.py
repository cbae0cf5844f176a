"""The sum of boxes that finishes an upsampling, and the moments that a norm after it needs."""

import dataclasses
from typing import Any

from jax import Array

from ..base import Axes, Result, RunPass
from ..box_sum import BoxSum
from ..norm import PerChannelPass, Statistics
from ..shards import Shard
from .base import JoinedPass


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeasuredBoxSum(JoinedPass, PerChannelPass):
    name = "measured_box_sum"
    box: BoxSum  # Without a remainder.
    statistics: Statistics  # Without a mask.

    def operands(self) -> dict[str, Axes]:
        return self.box.operands()

    def results(self, *operands: Any) -> list[Result]:
        (y,) = self.box.results(*operands)
        return [y, *self.statistics.results(y)]

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        x = operands[0]
        if not x.splits_space and x.is_real() is None:
            return run(self, *(shard.data for shard in operands))
        (y,) = self.box.on_shards(run, *operands)
        return [y, *self.statistics.on_shards(run, Shard(y, self.results(*operands)[0].shape, x.cuts))]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        (y,) = run(self.box, *operands)
        return [y, *run(self.statistics, y)]
