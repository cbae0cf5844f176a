"""From a caller's layout and arguments to a channels-last problem."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._passes.geometry import Axis, Geometry, Shape
from . import arguments

# Sizes and steps are 32-bit numbers in cuDNN and in our kernels.
_LONGEST = 2**31 - 1
# More than any device holds, and far enough below 2**63 that XLA, which aborts on an overflow, can count
# the bytes of a batch of such samples.
_LARGEST_SAMPLE = 2**38


def is_absurd(geometry: Geometry, given: Shape, channels: int) -> bool:
    """Whether a window's arguments make something that nothing can hold of an array of size `given`."""
    padded = [axis.size + max(axis.before, 0) + max(axis.after, 0) for axis in geometry.axes]
    if any(map(jax.export.is_symbolic_dim, (*padded, channels))):
        return False
    steps = [abs(n) for axis in geometry.axes for n in (axis.stride, axis.dilation, axis.before, axis.after)]
    added = [after - before for after, before in zip(padded, given)]
    added_values = (math.prod(padded) - math.prod(given)) * channels
    return max(*steps, *added) > _LONGEST or added_values > _LARGEST_SAMPLE


def check_size(geometry: Geometry, given: Shape, channels: int) -> None:
    if is_absurd(geometry, given, channels):
        raise ValueError(
            f"strides {geometry.strides}, padding {geometry.padding} and dilation {geometry.dilation} "
            f"between the spatial sizes {geometry.input_size} and {geometry.output_size} are too large: "
            "each must be below 2**31, and they may add less than 2**31 to a dimension and 2**38 values to a "
            "sample"
        )


@contextlib.contextmanager
def _naming_symbolic_sizes() -> Iterator[None]:
    try:
        yield
    except jax.errors.InconclusiveDimensionOperation as error:
        raise ValueError(
            "a symbolic spatial size leaves the padding or the result's size undecided: fix the size, or "
            "give it a lower bound and the padding as integers. The batch may be symbolic."
        ) from error


@dataclasses.dataclass(frozen=True)
class Layout:
    rank: int
    channels_first: bool
    batched: bool

    @classmethod
    def of(cls, name: str, data: Array, kernel_name: str, kernel_ndim: int, channels_first: bool) -> "Layout":
        rank = kernel_ndim - 2
        if not 1 <= rank <= 3:
            raise ValueError(
                f"{kernel_name} must have 3, 4 or 5 dimensions (two for channels and 1 to 3 spatial), "
                f"got {kernel_ndim}"
            )
        if data.ndim not in (rank + 1, rank + 2):
            raise ValueError(
                f"{name} must have {rank + 2} dimensions to fit {kernel_name}, or {rank + 1} without a "
                f"batch, got shape {data.shape}"
            )
        return cls(rank, bool(channels_first), data.ndim == rank + 2)

    def data_in(self, data: Array) -> Array:
        data = data if self.batched else data[None]
        return jnp.moveaxis(data, 1, -1) if self.channels_first else data

    def data_out(self, data: Array) -> Array:
        data = jnp.moveaxis(data, -1, 1) if self.channels_first else data
        return data if self.batched else data[0]

    def data_shape_in(self, shape: Shape) -> Shape:
        shape = shape if self.batched else (1, *shape)
        return (shape[0], *shape[2:], shape[1]) if self.channels_first else shape

    def data_shape_out(self, shape: Shape) -> Shape:
        shape = (shape[0], shape[-1], *shape[1:-1]) if self.channels_first else shape
        return shape if self.batched else shape[1:]

    def kernel_in(self, kernel: Array) -> Array:
        return jnp.moveaxis(kernel, (0, 1), (-1, -2)) if self.channels_first else kernel

    def kernel_out(self, kernel: Array) -> Array:
        return jnp.moveaxis(kernel, (-1, -2), (0, 1)) if self.channels_first else kernel

    def kernel_shape_in(self, shape: Shape) -> Shape:
        return (*shape[2:], shape[1], shape[0]) if self.channels_first else shape

    def check_channels(self, name: str, got: int, expected: int, source: str) -> None:
        if got != expected:
            order = "first" if self.channels_first else "last"
            raise ValueError(
                f"{name} has {got} channels (read as channels {order}), but {source} needs {expected}"
            )


@dataclasses.dataclass(frozen=True)
class Window:
    """The kernel's shape and the arguments that move it, before the input's size is known."""

    kernel_shape: Shape
    strides: Shape
    padding: Any
    dilation: Shape
    groups: int

    @classmethod
    def of(cls, kernel_shape: Shape, strides: Any, padding: Any, dilation: Any, groups: Any) -> "Window":
        rank = len(kernel_shape) - 2
        groups = arguments.integer("groups", groups, 1)
        if 0 in kernel_shape[:rank]:
            raise ValueError(f"kernel needs a spatial size of at least 1, got {kernel_shape[:rank]}")
        if kernel_shape[-1] % groups:
            raise ValueError(f"groups must divide the kernel's {kernel_shape[-1]} channels, got {groups}")
        strides = arguments.integers("strides", strides, rank, 1)
        dilation = arguments.integers("dilation", dilation, rank, 1)
        if max(*strides, *dilation) > _LONGEST:
            raise ValueError(f"strides {strides} or dilation {dilation} too large: each must be below 2**31")
        return cls(kernel_shape, strides, arguments.padding(padding, rank), dilation, groups)

    @property
    def source(self) -> str:
        return f"the kernel with groups={self.groups}"

    @property
    def input_channels(self) -> int:
        return self.kernel_shape[-2] * self.groups

    def over(self, size: Shape) -> Geometry:
        pairs = self.padding
        if isinstance(pairs, str):
            extents = [d * (k - 1) + 1 for k, d in zip(self.kernel_shape, self.dilation)]
            pairs = tuple(
                (int(a), int(b)) for a, b in lax.padtype_to_pads(size, extents, self.strides, pairs)
            )
        return Geometry(size, self.kernel_shape[:-2], self.strides, pairs, self.dilation, self.groups)

    @_naming_symbolic_sizes()
    def forward(self, name: str, size: Shape) -> Geometry:
        geometry = self.over(size)
        check_size(geometry, size, self.input_channels + self.kernel_shape[-1])
        if 0 in geometry.output_size:
            raise ValueError(
                f"{name} has spatial size {size}, which with padding {geometry.padding} is smaller than the "
                f"kernel's extent, {tuple(axis.extent for axis in geometry.axes)}"
            )
        return geometry

    @_naming_symbolic_sizes()
    def transposed(self, size: Shape, output_padding: Any, output_shape: Any) -> Geometry:
        """The geometry of the convolution whose output has `size`."""
        extra = arguments.integers("output_padding", output_padding, len(size), 0)
        if 0 in size:
            raise ValueError(f"x needs a spatial size of at least 1, got {size}")
        if output_shape is not None:
            if any(extra):
                raise ValueError(
                    f"give output_padding or output_shape, not both: got {extra} and {output_shape}"
                )
            geometry = self.over(arguments.integers("output_shape", output_shape, len(size), 1))
            if geometry.output_size != size:
                raise ValueError(
                    f"output_shape must be a spatial size that conv maps to x's, {size}, "
                    f"but {geometry.input_size} maps to {geometry.output_size}"
                )
            check_size(geometry, size, self.input_channels)
            return geometry
        unpadded = self.over(tuple(n * stride for n, stride in zip(size, self.strides)))
        axes = [self._lengthened(axis, n, more) for axis, n, more in zip(unpadded.axes, size, extra)]
        geometry = Geometry.of(axes, self.groups)
        if any(n < 1 for n in geometry.input_size):
            raise ValueError(
                f"padding {self.padding} leaves an output of size {geometry.input_size}; use less"
            )
        check_size(geometry, size, self.input_channels)
        return geometry

    def _lengthened(self, axis: Axis, output: int, extra: int) -> Axis:
        if extra >= max(axis.stride, axis.dilation):
            raise ValueError(
                "output_padding must be less than max(stride, dilation) = "
                f"{max(axis.stride, axis.dilation)}, got {extra}"
            )
        covered = (output - 1) * axis.stride + axis.extent
        same = self.padding in ("SAME", "SAME_LOWER")
        size = (axis.size if same else covered - axis.before - axis.after) + extra
        return axis._replace(size=size, after=covered - axis.before - size)
