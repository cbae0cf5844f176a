"""The rewrite that copies each output's window into channels, which leaves a matrix product.

It pays where a kernel is larger than the data: the product takes the kernel as it lies, and splits its
long sum among the cores, while a convolution needs it reordered and has too few outputs to fill a GPU.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._passes.base import accumulator_type
from .._passes.geometry import Axis, Geometry
from .._passes.problem import Problem
from .rewrites import Rewrite


def sources(geometry: Geometry) -> np.ndarray:
    """For each output and tap, the pixel that it reads, or one past the last for padding."""
    rank, pixels = geometry.rank, math.prod(geometry.input_size)
    grid = np.indices(geometry.output_size + geometry.kernel_size, sparse=True)
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, output, tap in zip(geometry.axes, grid[:rank], grid[rank:]):
        position = output * axis.stride + tap * axis.dilation - axis.before
        flat, inside = flat * axis.size + position, inside & (position >= 0) & (position < axis.size)
    return np.where(inside, flat, pixels).reshape(-1, geometry.taps)


def _readers(geometry: Geometry) -> np.ndarray:
    """For each pixel, the entries of `sources` that read it, filled up with one past the last."""
    read, pixels = sources(geometry).ravel(), math.prod(geometry.input_size)
    entries = np.argsort(read, kind="stable")[: np.count_nonzero(read < pixels)]
    pixel = read[entries]
    column = np.arange(pixel.size) - np.searchsorted(pixel, pixel)
    readers = np.full((pixels, column.max(initial=0) + 1), read.size)
    readers[pixel, column] = entries
    return readers


def _rows(data: Array, table: np.ndarray, channels: int) -> Array:
    """Zeros for an index past the last. With `mode="fill"` XLA would work out the mask, and slowly."""
    rows = data.reshape(len(data), -1, channels)
    taken = jnp.take(rows, table.astype(np.int32), axis=1, mode="clip")
    return jnp.where(table[..., None] < rows.shape[1], taken, 0)


def sum_of_rows(data: Array, table: np.ndarray, channels: int) -> Array:
    """Over the table's last axis, for each sample."""
    return _rows(data, table, channels).sum(-2, accumulator_type(data.dtype)).astype(data.dtype)


@dataclasses.dataclass(frozen=True)
class Unfold(Rewrite):
    name = "unfold"

    def inner(self, problem: Problem) -> Problem:
        geometry = Geometry.of([Axis(size) for size in problem.geometry.output_size])
        return problem.reshaped(geometry, problem.channels_in * problem.geometry.taps)

    def copies(self, problem: Problem) -> str:
        return "x"

    def map_x(self, problem: Problem, x: Array) -> Array:
        return _rows(x, sources(problem.geometry), problem.channels_in).reshape(
            self.inner(problem).shape("x")
        )

    def map_w(self, problem: Problem, w: Array) -> Array:
        return w.reshape(self.inner(problem).shape("w"))

    def transposed(self, problem: Problem, role: str, value: Array) -> Array:
        """A gather for x as well. JAX's transpose would be a scatter, with atomic sums in the data's type."""
        if role != "x":
            return super().transposed(problem, role, value)
        return sum_of_rows(value, _readers(problem.geometry), problem.channels_in).reshape(problem.shape("x"))
