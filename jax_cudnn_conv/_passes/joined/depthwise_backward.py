"""The pass that joins batch norm's last one with the gradients of a depthwise convolution before it."""

import dataclasses
from typing import Any

from jax import Array

from ..activations import IDENTITY, Activation
from ..base import CHANNELS, Axes, Dimensions, Result, RunPass, present
from ..conv import ConvPass
from ..geometry import Shape
from ..norm import BackwardApply
from ..shards import Shard
from .base import JoinedPass
from .prologue import PrologueWgrad, SummingDgrad


@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthwiseBackward(JoinedPass):
    """`BackwardApply`, whose x is the convolution's result y, and then dgrad and wgrad.

    Where the convolution has a prologue, its dgrad is a `SummingDgrad`, whose sums are a third result.
    """

    name = "depthwise_norm_backward"
    conv: ConvPass
    activation: Activation
    gated: bool = False
    prologue_activation: Activation = IDENTITY
    normalises: bool = False  # The prologue does.
    is_rectified: bool = False  # x has been through the prologue, which is a ReLU or a ReLU6 alone.

    @property
    def has_prologue(self) -> bool:
        return self.normalises or bool(self.prologue_activation)

    @property
    def through_norm(self) -> BackwardApply:
        return BackwardApply(activation=self.activation, gated=self.gated, options=self.options)

    def operands(self) -> dict[str, Axes]:
        of_norm = {"y" if name == "x" else name: axes for name, axes in self.through_norm.operands().items()}
        vectors = Axes.SHARED if self.normalises else None
        return of_norm | present(x=Axes.IMAGE, w=Axes.SHARED, prologue_vectors=vectors)

    def _with_prologue(self, kind: type, op: str) -> Any:
        return kind(
            conv=self.conv.bare(op),
            prologue_activation=self.prologue_activation,
            normalises=self.normalises,
            options=self.options,
        )

    def _gradients(self, dz: Any, x: Any, w: Any, *vectors: Any) -> list[tuple[Any, ...]]:
        """dgrad and wgrad, each with its operands."""
        dgrad: tuple[Any, ...] = self.conv.bare("dgrad"), dz, w
        wgrad: tuple[Any, ...] = self.conv.bare("wgrad"), x, dz
        if self.has_prologue:
            dgrad = self._with_prologue(SummingDgrad, "dgrad"), dz, w, x, *vectors
        if self.has_prologue and not self.is_rectified:
            wgrad = self._with_prologue(PrologueWgrad, "wgrad"), x, dz, *vectors
        return [dgrad, wgrad]

    def results(self, *operands: Any) -> list[Result]:
        count = len(self.through_norm.operands())
        (dx, *sums), (dw,) = (
            pass_.results(*arrays) for pass_, *arrays in self._gradients(operands[0], *operands[count:])
        )
        return [dx._replace(name="dx"), dw._replace(name="dw"), *sums]

    def side_by_side(self, members: int) -> "DepthwiseBackward":
        return dataclasses.replace(self, conv=self.conv.side_by_side(members))

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return axes.dimensions(shape, CHANNELS)

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        return self.conv.may_split(dimension, sizes, parts)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        count = len(self.through_norm.operands())
        x = operands[count]
        if not x.splits_space and x.is_real() is None:
            own = dataclasses.replace(self, conv=self.conv.with_groups_of(x))
            return run(own, *(shard.data for shard in operands))
        # Apart, one halo of dz does for those of dy and y.
        dz = operands[0].holding(*self.through_norm.on_shards(run, *operands[:count]))
        (dx, *sums), (dw,) = (
            pass_.on_shards(run, *shards) for pass_, *shards in self._gradients(dz, *operands[count:])
        )
        return [dx, dw, *sums]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        count = len(self.through_norm.operands())
        (dz,) = run(self.through_norm, *operands[:count])
        (dx, *sums), (dw,) = (run(*call) for call in self._gradients(dz, *operands[count:]))
        return [dx, dw, *sums]
