"""Max pooling and sum pooling, each with its gradient. Their windows have no dilation."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .activations import IDENTITY, Activation
from .base import Axes, Result, RunPass, accumulator_type, is_zero, present, spread
from .geometry import Geometry, Shape
from .norm import Apply, NormPass, PerChannelPass, activated
from .shards import Shard, inputs_with_halos, outputs_with_halos

MOST_MAX_POOL_TAPS = 256  # A winner takes one byte.


def _image(name: str, like: Any, size: Shape, dtype: Any = None) -> Result:
    return Result(name, (like.shape[0], *size, like.shape[-1]), np.dtype(dtype or like.dtype))


def _taps(geometry: Geometry, x: Array, fill: float) -> Iterator[Array]:
    """For each position of the window, in the order of memory, the value that every output sees there."""
    widths = [(0, 0, 0), *((*pair, 0) for pair in geometry.padding), (0, 0, 0)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), widths)
    spans = [(axis.output - 1) * axis.stride + 1 for axis in geometry.axes]
    for tap in itertools.product(*map(range, geometry.kernel_size)):
        limits = (x.shape[0], *(start + span for start, span in zip(tap, spans)), x.shape[-1])
        yield lax.slice(padded, (0, *tap, 0), limits, (1, *geometry.strides, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxPool(NormPass):
    """Each window's largest value, and the tap that holds it: the first of equal ones, or the first NaN.

    Padding counts as minus infinity. With `normalises`, the pool reads the result of a norm's `Apply`,
    rounded to x's type but never stored. Without that, it may add a bias to each largest value.
    """

    name = "max_pool"
    geometry: Geometry
    normalises: bool = False
    activation: Activation = IDENTITY
    biased: bool = False

    def operands(self) -> dict[str, Axes]:
        vectors = self.vector_axes if self.normalises else None
        return present(x=Axes.IMAGE, vectors=vectors, bias=Axes.SHARED if self.biased else None)

    def results(self, *operands: Any) -> list[Result]:
        x, size = operands[0], self.geometry.output_size
        return [_image("y", x, size), _image("winners", x, size, np.uint8)]

    def backward(self) -> "MaxPoolBackward":
        return MaxPoolBackward(geometry=self.geometry, options=self.options)

    def twin(self, *operands: Array) -> list[Array]:
        x = operands[0]
        if self.normalises:
            x = activated(self.activation, *operands).astype(x.dtype)
        y, winners = self._contest(list(_taps(self.geometry, x, -np.inf)))
        if self.biased:
            wide = accumulator_type(x.dtype)
            y = (y.astype(wide) + spread(operands[1].astype(wide), y)).astype(x.dtype)
        return [y, winners]

    def _contest(self, taps: Sequence[Array]) -> list[Array]:
        y, *later = taps
        winners = jnp.zeros_like(y, np.uint8)
        for tap, values in enumerate(later, 1):
            wins = ~(values <= y) & ~jnp.isnan(y)
            y, winners = jnp.where(wins, values, y), jnp.where(wins, np.uint8(tap), winners)
        return [y, winners]

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        x, vectors = operands[0], [shard.data for shard in operands[1:]]
        pads = any(cut.parts > 1 and any(pair) for cut, pair in zip(x.cuts[1:], self.geometry.padding))
        if pads and self.normalises:  # The padding will be among the pixels, and must not be normalised.
            apply = Apply(activation=self.activation, per_sample=self.per_sample, options=self.options)
            plain = MaxPool(geometry=self.geometry, options=self.options)
            return plain.on_shards(run, x.holding(*run(apply, x.data, *vectors)))
        geometry, data = inputs_with_halos(self.geometry, x, -np.inf if pads else 0)
        return run(dataclasses.replace(self, geometry=geometry), data, *vectors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxPoolBackward(PerChannelPass):
    """Adds each output's gradient to the pixel that won, in the accumulator's type."""

    name = "max_pool_backward"
    geometry: Geometry

    def operands(self) -> dict[str, Axes]:
        return {"dy": Axes.IMAGE, "winners": Axes.IMAGE}

    def results(self, *operands: Any) -> list[Result]:
        return [_image("dx", operands[0], self.geometry.input_size)]

    def twin(self, *operands: Array) -> list[Array]:
        dy, winners = operands
        wide = dy.astype(accumulator_type(dy.dtype))
        like = jnp.zeros_like(wide, shape=self.results(dy)[0].shape)
        by_tap = self._by_tap(wide, winners)
        (dx,) = jax.linear_transpose(lambda x: list(_taps(self.geometry, x, 0)), like)(by_tap)
        return [dx.astype(dy.dtype)]

    def _by_tap(self, dy: Array, winners: Array) -> list[Array]:
        return [jnp.where(winners == np.uint8(tap), dy, 0) for tap in range(self.geometry.taps)]

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        (geometry, dy), (_, winners) = (outputs_with_halos(self.geometry, shard) for shard in operands)
        (dx,) = run(dataclasses.replace(self, geometry=geometry), dy, winners)
        return [operands[0].image(dx, self.geometry.input_size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumPool(PerChannelPass):
    """Each window's sum times `scale`, in the accumulator's type; or, if `transposed`, the adjoint of that.

    Average pooling is the first. Nearest upsampling is the second, so its gradient is the first.
    """

    geometry: Geometry
    scale: float = 1.0
    divides_by_count: bool = False  # Also divides by the number of the window's pixels that are not padding.
    transposed: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "sum_pool_backward" if self.transposed else "sum_pool"

    def operands(self) -> dict[str, Axes]:
        return {"dy" if self.transposed else "x": Axes.IMAGE}

    def results(self, *operands: Any) -> list[Result]:
        if self.transposed:
            return [_image("dx", operands[0], self.geometry.input_size)]
        return [_image("y", operands[0], self.geometry.output_size)]

    def tangents(
        self, run: RunPass, results: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any]
    ) -> list[Array]:
        return run(self, *tangents)

    def cotangents(self, run: RunPass, of_results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        if is_zero(of_results[0]):
            return [None]
        return run(dataclasses.replace(self, transposed=not self.transposed), *of_results)

    def twin(self, *operands: Array) -> list[Array]:
        (image,) = operands
        wide = image.astype(accumulator_type(image.dtype))
        if not self.transposed:
            return [self._pool(wide).astype(image.dtype)]
        like = jnp.zeros_like(wide, shape=self.results(image)[0].shape)
        return [jax.vjp(self._pool, like)[1](wide)[0].astype(image.dtype)]

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        (image,) = operands
        if self.divides_by_count and image.splits_space:
            return [self._dividing_on_shards(run, image)]
        if not self.transposed:
            geometry, x = inputs_with_halos(self.geometry, image)
            return run(dataclasses.replace(self, geometry=geometry), x)
        geometry, dy = outputs_with_halos(self.geometry, image)
        (dx,) = run(dataclasses.replace(self, geometry=geometry), dy)
        return [image.image(dx, self.geometry.input_size)]

    def _dividing_on_shards(self, run: RunPass, image: Shard) -> Array:
        """A device's own pass cannot tell padding from a halo, so it only sums."""

        def divided(y: Shard) -> Array:
            counts = []
            for dim, axis in enumerate(self.geometry.axes, 1):
                first = y.positions(dim) * axis.stride - axis.before
                counts.append(jnp.clip(first + axis.kernel, 0, axis.size) - jnp.clip(first, 0, axis.size))
            return y.data / functools.reduce(jnp.multiply, counts).astype(y.dtype)

        summing = dataclasses.replace(self, divides_by_count=False)
        wide = image.holding(image.data.astype(accumulator_type(image.dtype)))
        if self.transposed:
            return summing.on_shards(run, wide.holding(divided(wide)))[0].astype(image.dtype)
        return divided(wide.holding(*summing.on_shards(run, wide))).astype(image.dtype)

    def _pool(self, x: Array) -> Array:
        geometry = self.geometry
        window_sum = functools.partial(
            lax.reduce_window,
            init_value=0.0,
            computation=lax.add,
            window_dimensions=(1, *geometry.kernel_size, 1),
            window_strides=(1, *geometry.strides, 1),
            padding=((0, 0), *geometry.padding, (0, 0)),
        )
        y = window_sum(x) * self.scale
        return y / window_sum(jnp.ones((1, *geometry.input_size, 1), x.dtype)) if self.divides_by_count else y
