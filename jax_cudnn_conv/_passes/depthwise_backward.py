"""The pass that joins batch norm's last one with the gradients of a depthwise convolution before it."""

import dataclasses
from typing import Any

from jax import Array

from .activations import Activation
from .base import CHANNELS, Axes, Dimensions, Result, RunPass
from .conv import ConvPass
from .geometry import Shape
from .joined import JoinedPass
from .norm import BackwardApply
from .shards import Shard


@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthwiseBackward(JoinedPass):
    """`BackwardApply`, whose x is the convolution's result y, and then dgrad and wgrad."""

    name = "depthwise_norm_backward"
    conv: ConvPass
    activation: Activation
    gated: bool = False

    @property
    def through_norm(self) -> BackwardApply:
        return BackwardApply(activation=self.activation, gated=self.gated, options=self.options)

    def operands(self) -> dict[str, Axes]:
        of_norm = {"y" if name == "x" else name: axes for name, axes in self.through_norm.operands().items()}
        return of_norm | {"x": Axes.IMAGE, "w": Axes.SHARED}

    def results(self, *operands: Any) -> list[Result]:
        *_, x, w = operands
        return [Result("dx", x.shape, x.dtype), Result("dw", w.shape, w.dtype, Axes.SHARED, "sum")]

    def side_by_side(self, members: int) -> "DepthwiseBackward":
        return dataclasses.replace(self, conv=self.conv.side_by_side(members))

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return axes.dimensions(shape, CHANNELS)

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        return self.conv.may_split(dimension, sizes, parts)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        *norm_operands, x, w = operands
        if not x.splits_space and x.is_real() is None:
            own = dataclasses.replace(self, conv=self.conv.with_groups_of(x))
            return run(own, *(shard.data for shard in operands))
        # Apart, one halo of dz does for those of dy and y.
        dz = operands[0].holding(*self.through_norm.on_shards(run, *norm_operands))
        return [
            *self.conv.bare("dgrad").on_shards(run, dz, w),
            *self.conv.bare("wgrad").on_shards(run, x, dz),
        ]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        *norm_operands, x, w = operands
        (dz,) = run(self.through_norm, *norm_operands)
        return [*run(self.conv.bare("dgrad"), dz, w), *run(self.conv.bare("wgrad"), x, dz)]
