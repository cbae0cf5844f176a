"""A norm over each pixel's channels, such as layer norm, as one pass each way.

Both passes carry the model's own formula. The backward one works the statistics out again, so only x is kept.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .activations import IDENTITY, Activation
from .base import Axes, Pass, Result, RunPass, accumulator_type, present, spread
from .norm import rows_of, stack_rows, sum_per_channel
from .scalar.pixel_program import PixelProgram
from .shards import Shard

# A thread of the kernels takes one access of a pixel, and at most a block shares the pixel.
ACCESS_BYTES, MOST_PIXEL_BYTES = 16, 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ChannelNormPass(Pass):
    formula: PixelProgram  # Of x and the rows of `vectors`.
    activation: Activation = IDENTITY
    groups: int = 1  # Runs of channels that each have statistics of their own.

    def side_by_side(self, members: int) -> Self:
        return dataclasses.replace(self, groups=self.groups * members)

    @property
    def _vector_axes(self) -> Axes | None:
        return Axes.SHARED if self.formula.vectors else None

    def _arguments(self, operands: dict[str, Array]) -> list[Array]:
        """Those of the formula."""
        x, rows = operands["x"], rows_of(operands["vectors"]) if self.formula.vectors else []
        return [x.astype(accumulator_type(x.dtype)), *(spread(row, x) for row in rows)]

    def _normalised(self, *arguments: Array) -> Array:
        in_groups = (
            array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)
            for array in arguments
        )
        return self.activation(self.formula(*in_groups)).reshape(arguments[0].shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelNorm(_ChannelNormPass):
    """`activation(formula(x, *vectors))`, rounded once to a type of its own."""

    name = "channel_norm"
    dtype: np.dtype

    def operands(self) -> dict[str, Axes]:
        return present(x=Axes.IMAGE, vectors=self._vector_axes)

    def results(self, *operands: Any) -> list[Result]:
        return [Result("y", operands[0].shape, self.dtype)]

    def backward(self, adds_skip: bool = False) -> "ChannelNormBackward":
        return ChannelNormBackward(
            formula=self.formula,
            activation=self.activation,
            groups=self.groups,
            adds_skip=adds_skip,
            options=self.options,
        )

    def twin(self, *operands: Array) -> list[Array]:
        return [self._normalised(*self._arguments(self.named(operands))).astype(self.dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChannelNormBackward(_ChannelNormPass):
    """The gradients of x and of the vectors."""

    name = "channel_norm_backward"
    adds_skip: bool = False  # A further gradient of x.

    def operands(self) -> dict[str, Axes]:
        skip = Axes.IMAGE if self.adds_skip else None
        return present(x=Axes.IMAGE, dy=Axes.IMAGE, vectors=self._vector_axes, skip=skip)

    def results(self, *operands: Any) -> list[Result]:
        x, rows = operands[0], self.formula.vectors
        dx = Result("dx", x.shape, x.dtype)
        dvectors = Result("dvectors", (rows, x.shape[-1]), accumulator_type(x.dtype), Axes.SHARED, "sum")
        return [dx, dvectors] if rows else [dx]

    def twin(self, *operands: Array) -> list[Array]:
        return self._gradients(operands)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        arrays = [shard.data for shard in operands]
        if (is_real := operands[0].is_real()) is None:
            return run(self, *arrays)
        # The formula may give NaN for a pixel of zeros, and the kernel takes no mask.
        return self._gradients(arrays, is_real)

    def _gradients(self, operands: Sequence[Array], is_real: Array | None = None) -> list[Array]:
        named = self.named(operands)
        x, *vectors = self._arguments(named)
        _, pullback = jax.vjp(self._normalised, x, *(vector + jnp.zeros_like(x) for vector in vectors))
        dx, *terms = pullback(named["dy"].astype(x.dtype))
        dx = (dx + named["skip"].astype(x.dtype) if self.adds_skip else dx).astype(named["x"].dtype)
        sums = [sum_per_channel(term if is_real is None else jnp.where(is_real, term, 0)) for term in terms]
        return [dx, stack_rows(sums)] if sums else [dx]
