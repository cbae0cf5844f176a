"""The three passes of a convolution whose input is `activation((x - center) * gain + shift)`.

That input is never stored. Center, gain and shift are the rows of `vectors`, as in norm.py.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from jax import Array

from ..activations import Activation
from ..base import Axes, Dimensions, Result, RunPass, accumulator_type, present, spread
from ..conv import ConvPass
from ..geometry import Shape
from ..norm import Apply, BackwardReduce, sum_per_channel
from ..shards import Shard
from .base import JoinedPass


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProloguePass(JoinedPass):
    conv: ConvPass  # The pass of the same name without a prologue.
    prologue_activation: Activation
    normalises: bool = False  # Without vectors the prologue is the activation alone.
    per_sample: bool = False

    @property
    def _vectors(self) -> dict[str, Axes]:
        """The last operand, if there is one."""
        return {"vectors": Axes.PER_SAMPLE if self.per_sample else Axes.SHARED} if self.normalises else {}

    def _norm_pass(self, kind: type, **fields: Any) -> Any:
        return kind(
            activation=self.prologue_activation, per_sample=self.per_sample, options=self.options, **fields
        )

    def _input(self, run: RunPass, x: Array, operands: Sequence[Array]) -> Array:
        if self.normalises:
            return run(self._norm_pass(Apply), x, operands[-1])[0]
        return self.prologue_activation(x.astype(accumulator_type(x.dtype))).astype(x.dtype)

    def side_by_side(self, members: int) -> Self:
        return dataclasses.replace(self, conv=self.conv.side_by_side(members))

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return self.conv.dimensions("x" if name in ("vectors", "sums", "dx") else name, axes, shape)

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        return self.conv.may_split(dimension, sizes, parts)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        images = [shard for shard, axes in zip(operands, self.operands().values()) if axes is Axes.IMAGE]
        splits_channels = any(shard.cuts[-1].parts > 1 for shard in operands)
        if splits_channels or any(image.splits_space or image.is_real() is not None for image in images):
            return self._apart_on_shards(run, *operands)  # A halo's padding must not go through the prologue.
        return run(self, *(shard.data for shard in operands))

    def _apart_on_shards(self, run: RunPass, x: Shard, *others: Shard) -> list[Array]:
        activated = x.holding(self._input(run, x.data, [shard.data for shard in others]))
        return self.conv.on_shards(run, activated, *others[: len(self.conv.operands()) - 1])

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        return run(
            self.conv, self._input(run, operands[0], operands), *operands[1 : len(self.conv.operands())]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrologueFprop(ProloguePass):
    name = "prologue_fprop"

    def operands(self) -> dict[str, Axes]:
        return self.conv.operands() | self._vectors

    def results(self, *operands: Any) -> list[Result]:
        return self.conv.results(*operands[:2])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrologueWgrad(ProloguePass):
    """It reads all of y's gradient, so it can give that of a bias too."""

    name = "prologue_wgrad"
    gives_bias: bool = False

    def operands(self) -> dict[str, Axes]:
        return self.conv.operands() | self._vectors

    def results(self, *operands: Any) -> list[Result]:
        x, dy = operands[:2]
        bias = Result("bias", dy.shape[-1:], accumulator_type(dy.dtype), Axes.SHARED, "sum")
        return [*self.conv.results(x, dy), bias] if self.gives_bias else self.conv.results(x, dy)

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return super().dimensions("y" if name == "bias" else name, axes, shape)

    def _of_bias(self, dy: Array) -> list[Array]:
        return [sum_per_channel(dy.astype(accumulator_type(dy.dtype)))] if self.gives_bias else []

    def _apart_on_shards(self, run: RunPass, x: Shard, *others: Shard) -> list[Array]:
        return [*super()._apart_on_shards(run, x, *others), *self._of_bias(others[0].cleared().data)]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        return [*super().apart(run, *operands), *self._of_bias(operands[1])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrologueDgrad(ProloguePass):
    """Without vectors, the gradient of x plus `residual`.

    With them, the gradient of the prologue's result and `BackwardReduce`'s sums, for `BackwardApply`.
    """

    name = "prologue_dgrad"
    residual: bool = False

    def operands(self) -> dict[str, Axes]:
        images = present(x=Axes.IMAGE, residual=Axes.IMAGE if self.residual else None)
        return self.conv.operands() | images | self._vectors

    def results(self, *operands: Any) -> list[Result]:
        x = operands[2]
        sums = self._norm_pass(BackwardReduce).results(x) if self.normalises else []
        return [Result("dx", x.shape, x.dtype), *sums]

    def _through_activation(self, gradient: Array, x: Array, *residual: Array) -> Array:
        gradient, before, *added = (v.astype(accumulator_type(x.dtype)) for v in (gradient, x, *residual))
        return sum(added, self.prologue_activation.gradient(before, gradient)).astype(x.dtype)

    def _apart_on_shards(self, run: RunPass, dy: Shard, *others: Shard) -> list[Array]:
        w, x, *rest = others
        (gradient,) = self.conv.on_shards(run, dy, w)
        if self.normalises:
            return [gradient, *self._norm_pass(BackwardReduce).on_shards(run, x.holding(gradient), x, *rest)]
        return [self._through_activation(gradient, x.data, *(shard.data for shard in rest))]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        dy, w, *others = operands
        (gradient,) = run(self.conv, dy, w)
        if self.normalises:
            return [gradient, *run(self._norm_pass(BackwardReduce), gradient, *others)]
        return [self._through_activation(gradient, *others)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SummingDgrad(PrologueDgrad):
    """The gradient before the prologue's activation, with `BackwardReduce`'s sums of it.

    Without vectors it takes only the first sum. `residual` is a further gradient of the activation's result.
    """

    name = "summing_dgrad"
    biased: bool = False  # Instead of vectors, a bias is added to x before the activation.

    def operands(self) -> dict[str, Axes]:
        return super().operands() | present(bias=Axes.SHARED if self.biased else None)

    def results(self, *operands: Any) -> list[Result]:
        x = operands[2]
        (sums,) = self._norm_pass(BackwardReduce).results(x)
        return [
            Result("dx", x.shape, x.dtype),
            sums if self.normalises else sums._replace(shape=(1, x.shape[-1])),
        ]

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return super().dimensions("x" if name == "bias" else name, axes, shape)

    def _with_sum(self, gradient: Array, x: Array, *others: Array) -> list[Array]:
        wide = accumulator_type(x.dtype)
        total, before = gradient.astype(wide), x.astype(wide)
        if self.residual:
            total += others[0].astype(wide)
        if self.biased:
            before += spread(others[-1].astype(wide), x)
        g = self.prologue_activation.gradient(before, total).astype(x.dtype)
        return [g, sum_per_channel(g.astype(wide))[None]]

    def _apart_on_shards(self, run: RunPass, dy: Shard, *others: Shard) -> list[Array]:
        w, x, *rest = others
        images = x.holding(self.conv.on_shards(run, dy, w)[0]), x
        if self.normalises:
            return self._norm_pass(BackwardReduce, gives_gradient=True).on_shards(run, *images, *rest)[::-1]
        return self._with_sum(*(shard.cleared().data for shard in (*images, *rest)))

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        dy, w, *others = operands
        (gradient,) = run(self.conv, dy, w)
        if self.normalises:
            return run(self._norm_pass(BackwardReduce, gives_gradient=True), gradient, *others)[::-1]
        return self._with_sum(gradient, *others)
