"""A convolution's windows as tables of indices, and gathers by such tables."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import accumulator_type
from .geometry import Geometry


def sources(geometry: Geometry) -> np.ndarray:
    """For each output and tap, the pixel that it reads, or one past the last for padding."""
    rank, pixels = geometry.rank, math.prod(geometry.input_size)
    grid = np.indices(geometry.output_size + geometry.kernel_size, sparse=True)
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, output, tap in zip(geometry.axes, grid[:rank], grid[rank:]):
        position = output * axis.stride + tap * axis.dilation - axis.before
        flat, inside = flat * axis.size + position, inside & (position >= 0) & (position < axis.size)
    return np.where(inside, flat, pixels).reshape(-1, geometry.taps)


def readers(geometry: Geometry) -> np.ndarray:
    """For each pixel, the entries of `sources` that read it, filled up with one past the last."""
    read, pixels = sources(geometry).ravel(), math.prod(geometry.input_size)
    entries = np.argsort(read, kind="stable")[: np.count_nonzero(read < pixels)]
    pixel = read[entries]
    column = np.arange(pixel.size) - np.searchsorted(pixel, pixel)
    readers = np.full((pixels, column.max(initial=0) + 1), read.size)
    readers[pixel, column] = entries
    return readers


def take_rows(data: Array, table: np.ndarray, channels: int) -> Array:
    """Zeros for an index past the last. With `mode="fill"` XLA would work out the mask, and slowly."""
    rows = data.reshape(len(data), -1, channels)
    taken = jnp.take(rows, table.astype(np.int32), axis=1, mode="clip")
    return jnp.where(table[None, ..., None] < rows.shape[1], taken, 0)


def sum_of_rows(data: Array, table: np.ndarray, channels: int) -> Array:
    """Over the table's last axis, for each sample."""
    return take_rows(data, table, channels).sum(-2, accumulator_type(data.dtype)).astype(data.dtype)
