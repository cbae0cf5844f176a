"""Rewrites of the spatial axes that leave each pixel's channels together."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from .._backends.protocol import Runner
from .._passes.conv import pad_spatial
from .._passes.geometry import Axis, Geometry, ceil_div
from .._passes.problem import Problem
from .base import Rewrite


@dataclasses.dataclass(frozen=True)
class ExplicitPadding(Rewrite):
    """Pads or crops x itself. cuDNN cannot crop, and few engines take padding wider than the kernel."""

    name = "explicit_padding"

    def inner(self, problem: Problem) -> Problem:
        axes = [
            a._replace(size=a.size + a.before + a.after, before=0, after=0) for a in problem.geometry.axes
        ]
        return problem.reshaped(Geometry.of(axes, problem.geometry.groups))

    def map_x(self, problem: Problem, x: Array) -> Array:
        return pad_spatial(x, problem.geometry.padding)


@dataclasses.dataclass(frozen=True)
class AsFprop(Rewrite):
    """Without strides, dgrad is fprop with the kernel flipped, which has more engines and epilogues."""

    name = "as_fprop"

    def inner(self, problem: Problem) -> Problem:
        axes = [
            Axis(a.output, a.kernel, 1, a.extent - 1 - a.before, a.extent - 1 - a.after, a.dilation)
            for a in problem.geometry.axes
        ]
        swapped = problem.reshaped(
            Geometry.of(axes, problem.geometry.groups), problem.channels_out, problem.channels_in
        )
        return dataclasses.replace(swapped, pass_=dataclasses.replace(swapped.pass_, op="fprop"))

    def copies(self, problem: Problem) -> str:
        return "w"

    def run(self, problem: Problem, run_inner: Runner, *operands: Array) -> list[Array]:
        dy, w, *others = operands
        grouped = jnp.flip(w, range(w.ndim - 2)).reshape(*w.shape[:-1], problem.geometry.groups, -1)
        return run_inner(dy, lax.collapse(grouped.swapaxes(-1, -3), -2), *others)


@dataclasses.dataclass(frozen=True)
class AsColumn(Rewrite):
    """cuDNN has no 1D convolution, and gets one as a row. Its engines' limits differ for a column."""

    name = "as_column"

    def inner(self, problem: Problem) -> Problem:
        return problem.reshaped(Geometry.of([*problem.geometry.axes, Axis(1)], problem.geometry.groups))

    def copies(self, problem: Problem) -> str:
        return ""

    def map_x(self, problem: Problem, x: Array) -> Array:
        return x[:, :, None]

    def map_w(self, problem: Problem, w: Array) -> Array:
        return w[:, None]

    def map_y(self, problem: Problem, inner_y: Array) -> Array:
        return inner_y.squeeze(2)


@dataclasses.dataclass(frozen=True)
class PhasesToBatch(Rewrite):
    """Removes dilation. Without a stride, every d-th pixel makes an image that meets no other pixel."""

    name = "phases_to_batch"

    @staticmethod
    def phases(problem: Problem) -> list[int]:
        return [axis.dilation if axis.stride == 1 < axis.kernel else 1 for axis in problem.geometry.axes]

    def inner(self, problem: Problem) -> Problem:
        axes = [
            axis if count == 1 else Axis(ceil_div(axis.output, count) + axis.kernel - 1, axis.kernel)
            for axis, count in zip(problem.geometry.axes, self.phases(problem))
        ]
        inner = problem.reshaped(Geometry.of(axes, problem.geometry.groups))
        return dataclasses.replace(inner, batch=problem.batch * math.prod(self.phases(problem)))

    def map_x(self, problem: Problem, x: Array) -> Array:
        inner, phases = self.inner(problem), self.phases(problem)
        by_axis = list(zip(problem.geometry.axes, inner.geometry.input_size, phases))
        x = pad_spatial(
            x, [(a.before, size * n - a.size - a.before) if n > 1 else (0, 0) for a, size, n in by_axis]
        )
        x = x.reshape(len(x), *(part for _, size, count in by_axis for part in (size, count)), x.shape[-1])
        last = x.ndim - 1
        return x.transpose(0, *range(2, last, 2), *range(1, last, 2), last).reshape(inner.shape("x"))

    def map_y(self, problem: Problem, inner_y: Array) -> Array:
        phases, (_, *sizes, channels), rank = self.phases(problem), inner_y.shape, problem.geometry.rank
        y = inner_y.reshape(problem.batch, *phases, *sizes, channels)
        y = y.transpose(0, *(axis for i in range(1, rank + 1) for axis in (rank + i, i)), y.ndim - 1)
        y = y.reshape(problem.batch, *(size * count for size, count in zip(sizes, phases)), channels)
        return lax.slice(y, (0,) * y.ndim, problem.shape("y"))
