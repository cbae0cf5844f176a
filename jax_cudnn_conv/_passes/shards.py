"""One device's part of an array, and the halos that a window needs from its neighbours.

XLA gives each device the same number of elements, so where they do not divide a dimension, the last devices
hold garbage beyond its end. That is the excess.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .geometry import Geometry, Shape, ceil_div


class Cut(NamedTuple):
    """How one dimension is split among devices."""

    names: tuple[str, ...]  # The mesh axes, major first. None at all leaves the dimension whole.
    mesh: Mapping[str, int]

    @property
    def parts(self) -> int:
        return math.prod(self.mesh[name] for name in self.names)

    def own_part(self) -> Any:
        return lax.axis_index(self.names) if self.names else 0

    def from_neighbour(self, piece: Array, distance: int) -> Array:
        """The piece of the device that many parts further on, or zeros if there is none."""
        # ppermute numbers devices in the mesh's order of axes, whichever order splits the array.
        names = tuple(name for name in self.mesh if name in self.names)
        grid = np.arange(self.parts).reshape([self.mesh[name] for name in names])
        number = grid.transpose([names.index(name) for name in self.names]).ravel().tolist()
        pairs = [
            (number[i + distance], number[i]) for i in range(self.parts) if 0 <= i + distance < self.parts
        ]
        return lax.ppermute(piece, names, pairs) if pairs else jnp.zeros_like(piece)


@dataclasses.dataclass(frozen=True)
class Shard:
    data: Array
    shape: Shape  # The whole array's, so that a pass can work out its results from shards too.
    cuts: tuple[Cut, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def splits_space(self) -> bool:
        return any(cut.parts > 1 for cut in self.cuts[1:-1])

    def holding(self, data: Array) -> Self:
        return dataclasses.replace(self, data=data)

    def positions(self, dim: int, start: int = 0, step: int | None = None) -> Array:
        """Where each element lies in the whole, shaped to broadcast."""
        length = self.data.shape[dim]
        shape = [length if i == dim else 1 for i in range(self.data.ndim)]
        first = start + self.cuts[dim].own_part() * (length if step is None else step)
        return lax.broadcasted_iota(np.int32, shape, dim) + first

    def is_real(self, dims: slice = slice(None)) -> Array | None:
        """False for the excess along these dimensions, or None if they have none."""
        uneven = [i for i in range(self.data.ndim)[dims] if self.shape[i] % self.cuts[i].parts]
        masks = [self.positions(i) < self.shape[i] for i in uneven]
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def cleared(self) -> Self:
        """With zeros for the excess."""
        is_real = self.is_real()
        return (
            self
            if is_real is None
            else self.holding(jnp.where(is_real, self.data, jnp.zeros((), self.dtype)))
        )

    def span(self, dim: int, start: int, step: int, length: int, fill: float = 0) -> Self:
        """Device i gets `length` elements from `start + i * step` on, and `fill` beyond the array's ends."""
        cut, held = self.cuts[dim], self.data.shape[dim]
        offsets = start, start + (cut.parts - 1) * (step - held)  # Into the first and last devices' own.
        before, after = max(0, -min(offsets)), max(0, max(offsets) + length - held)
        pieces = [self.data]
        for distance, missing in enumerate(range(before, 0, -held), 1):
            tail = lax.slice_in_dim(self.data, max(0, held - missing), held, axis=dim)
            pieces.insert(0, cut.from_neighbour(tail, -distance))
        for distance, missing in enumerate(range(after, 0, -held), 1):
            head = lax.slice_in_dim(self.data, 0, min(held, missing), axis=dim)
            pieces.append(cut.from_neighbour(head, distance))
        joined, first = lax.concatenate(pieces, dim), before + start
        if step != held:
            first += cut.own_part() * (step - held)
        spanned = self.holding(lax.dynamic_slice_in_dim(joined, first, length, dim))
        if fill == 0 and held * cut.parts == self.shape[dim]:
            return spanned
        positions = spanned.positions(dim, start, step)
        is_inside = (positions >= 0) & (positions < self.shape[dim])
        return self.holding(jnp.where(is_inside, spanned.data, jnp.asarray(fill, self.dtype)))

    def in_parts_of(self, sizes: Shape) -> Array:
        """The image, divided anew so that each device holds this many pixels along each spatial dimension."""
        for dim, size in enumerate(sizes, 1):
            if size != self.data.shape[dim]:
                self = self.span(dim, 0, size, size)
        return self.data

    def image(self, data: Array, size: Shape) -> Array:
        """This device's part of another image of the pass, from what `outputs_with_halos` let it compute."""
        other = dataclasses.replace(self, data=data, shape=(self.shape[0], *size, self.shape[-1]))
        return other.in_parts_of(tuple(ceil_div(n, cut.parts) for n, cut in zip(size, self.cuts[1:])))


def inputs_with_halos(geometry: Geometry, x: Shard, fill: float = 0) -> tuple[Geometry, Array]:
    """All that the windows of this device's outputs read, with `fill` for padding, and their geometry."""
    axes = []
    for dim, (axis, cut) in enumerate(zip(geometry.axes, x.cuts[1:]), 1):
        if cut.parts > 1:
            step = ceil_div(axis.output, cut.parts) * axis.stride
            length = step + max(0, axis.extent - axis.stride)
            x = x.span(dim, -axis.before, step, length, fill)
            axis = axis._replace(size=length, before=0, after=0)
        axes.append(axis)
    return Geometry.of(axes, geometry.groups), x.data


def outputs_with_halos(geometry: Geometry, y: Shard) -> tuple[Geometry, Array]:
    """All outputs whose windows reach this device's inputs, and their geometry.

    Every device runs one program, so each takes a whole number of strides. That can be more than its share.
    """
    axes = []
    for dim, (axis, cut) in enumerate(zip(geometry.axes, y.cuts[1:]), 1):
        if cut.parts > 1:
            stride = axis.stride
            step = ceil_div(axis.size, cut.parts * stride)
            first = min(ceil_div(axis.before - axis.extent + 1, stride), axis.before // stride)
            last = step + (axis.before - 1) // stride
            y = y.span(dim, first, step, last - first + 1)
            after = (last - step) * stride + axis.extent - axis.before
            axis = axis._replace(
                size=step * stride, before=axis.before - first * stride, after=after
            ).balanced()
        axes.append(axis)
    return Geometry.of(axes, geometry.groups), y.data
