"""Passes that join layers whose images only a backward pass would need."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from ..activations import IDENTITY, Activation
from ..base import CHANNELS, Axes, Dimensions, Result, RunPass, accumulator_type, spread
from ..conv import ConvPass
from ..geometry import Shape
from ..norm import stack_rows, sum_per_channel
from ..shards import Shard
from .base import JoinedPass
from .prologue import PrologueFprop


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AroundFprop(JoinedPass):
    conv: ConvPass

    must_win_a_timing = True

    def side_by_side(self, members: int) -> Self:
        return dataclasses.replace(self, conv=self.conv.side_by_side(members))

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        return self.conv.may_split(dimension, sizes, parts)


def _splits_only_the_batch(operands: Sequence[Shard]) -> bool:
    return not operands[0].splits_space and all(shard.cuts[-1].parts == 1 for shard in operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SqueezedFprop(_AroundFprop):
    """A depthwise fprop, and the sums over each sample's pixels that a gate after it needs."""

    name = "squeezed_fprop"

    def operands(self) -> dict[str, Axes]:
        return self.conv.operands()

    def results(self, *operands: Any) -> list[Result]:
        (y,) = self.conv.results(*operands)
        shape = 1, y.shape[0], y.shape[-1]
        return [y, Result("sums", shape, accumulator_type(y.dtype), Axes.PER_SAMPLE, "sum")]

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return self.conv.dimensions(name, axes, shape)

    @staticmethod
    def _sums(y: Array) -> Array:
        return sum_per_channel(y.astype(accumulator_type(y.dtype)), per_sample=True)[None]

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        if _splits_only_the_batch(operands):
            return run(self, *(shard.data for shard in operands))
        (y,) = self.conv.on_shards(run, *operands)
        return [y, self._sums(Shard(y, self.results(*operands)[0].shape, operands[0].cuts).cleared().data)]

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        (y,) = run(self.conv, *operands)
        return [y, self._sums(y)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidenedDepthwise(JoinedPass):
    """A 1x1 fprop and the depthwise one after it, which may be a `SqueezedFprop`."""

    name = "widened_depthwise"
    widening: ConvPass  # Without its activation, which a kernel needs under a name of its own.
    widening_activation: Activation
    depthwise: ConvPass | SqueezedFprop
    precision: lax.Precision  # The 1x1 layer's, which is the one that a kernel needs.

    must_win_a_timing = True

    @classmethod
    def of(cls, widening: ConvPass, depthwise: ConvPass | SqueezedFprop) -> Self:
        return cls(
            widening=_with_activation(widening, Activation()),
            widening_activation=widening.epilogue.activation,
            depthwise=depthwise,
            precision=widening.precision,
            options=widening.options,
        )

    @property
    def _first(self) -> ConvPass:
        return _with_activation(self.widening, self.widening_activation)

    def _by_layer(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        count = len(self.widening.operands())
        return operands[:count], operands[count:]

    def operands(self) -> dict[str, Axes]:
        own = {f"widening_{name}": axes for name, axes in self.widening.operands().items() if name != "x"}
        return {"x": Axes.IMAGE} | own | self.depthwise.operands()

    def results(self, *operands: Any) -> list[Result]:
        of_first, of_second = self._by_layer(operands)
        return self.depthwise.results(*self.widening.results(*of_first), *of_second)

    def side_by_side(self, members: int) -> Self:
        widening, depthwise = self.widening.side_by_side(members), self.depthwise.side_by_side(members)
        return dataclasses.replace(self, widening=widening, depthwise=depthwise)

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        stays_whole = name == "x" and self.widening.geometry.groups == 1
        return axes.dimensions(shape, None if stays_whole else CHANNELS)

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        keeps_groups = self.widening.geometry.groups == 1 or self.widening.may_split(dimension, sizes, parts)
        return keeps_groups and self.depthwise.may_split(dimension, sizes, parts)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        if _splits_only_the_batch(operands):
            return run(self, *(shard.data for shard in operands))
        (x, w, *others), of_second = self._by_layer(operands)
        (data,) = self._first.on_shards(run, x, w, *others)
        wide = Shard(data, self.widening.results(x, w)[0].shape, (*x.cuts[:-1], w.cuts[-1]))
        return self.depthwise.on_shards(run, wide, *of_second)

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        of_first, of_second = self._by_layer(operands)
        return run(self.depthwise, *run(self._first, *of_first), *of_second)


def _with_activation(conv: ConvPass, activation: Activation) -> ConvPass:
    return dataclasses.replace(conv, epilogue=dataclasses.replace(conv.epilogue, activation=activation))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedFprop(_AroundFprop):
    """An fprop of x times the one row of `gate`, which has a factor for each sample and channel."""

    name = "gated_fprop"

    def operands(self) -> dict[str, Axes]:
        return self.conv.operands() | {"gate": Axes.PER_SAMPLE}

    def results(self, *operands: Any) -> list[Result]:
        return self.conv.results(*operands[:2])

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        return self.conv.dimensions("x" if name == "gate" else name, axes, shape)

    @staticmethod
    def _gated(x: Array, gate: Array) -> Array:
        return (x.astype(gate.dtype) * spread(gate[0], x)).astype(x.dtype)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        if _splits_only_the_batch(operands):
            return run(self, *(shard.data for shard in operands))
        x, *others, gate = operands
        return self.conv.on_shards(run, x.holding(self._gated(x.data, gate.data)), *others)

    def apart(self, run: RunPass, *operands: Array) -> list[Array]:
        """A gate is also a prologue, which suits a layer with many channels better."""
        *of_conv, (gain,) = operands
        as_prologue = WidePrologueFprop(
            conv=self.conv,
            prologue_activation=IDENTITY,
            normalises=True,
            per_sample=True,
            options=self.options,
        )
        return run(as_prologue, *of_conv, stack_rows([jnp.zeros_like(gain), gain, jnp.zeros_like(gain)]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidePrologueFprop(PrologueFprop):
    """Of a layer so wide that its prologue may cost as much as a pass of its own."""

    must_win_a_timing = True
