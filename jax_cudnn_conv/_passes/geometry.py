"""The spatial side of a convolution."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
FULL_TILE = 64  # Fewer channels than this leave part of a tensor-core tile idle.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pixels_per_tile(width: int, channels: int) -> int:
    """How many pixels of a row can lie side by side in one tile: a power of two that divides the width."""
    return math.gcd(width, 2 ** (max(1, FULL_TILE // channels).bit_length() - 1))


class Axis(NamedTuple):
    """One spatial dimension."""

    size: int
    kernel: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def output(self) -> int:
        return max(0, (self.size + self.before + self.after - self.extent) // self.stride + 1)

    @property
    def has_empty_window(self) -> bool:
        """Whether the first or the last window lies wholly in the padding."""
        return self.before >= self.extent or (self.output - 1) * self.stride - self.before >= self.size

    def balanced(self) -> "Axis":
        """The same axis, with `after` as near to `before` as the stride allows, for more engines."""
        least = (self.output - 1) * self.stride + self.extent - self.size - self.before
        return self._replace(after=min(max(self.before, 0, least), least + self.stride - 1))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Holds no batch or channel count, so it is as true of one shard as of the whole array."""

    input_size: Shape
    kernel_size: Shape
    strides: Shape
    padding: Padding
    dilation: Shape
    groups: int = 1

    @classmethod
    def of(cls, axes: list[Axis], groups: int = 1) -> "Geometry":
        size, kernel, stride, before, after, dilation = zip(*axes)
        return cls(size, kernel, stride, tuple(zip(before, after)), dilation, groups)

    @property
    def axes(self) -> Iterator[Axis]:
        fields = zip(self.input_size, self.kernel_size, self.strides, self.padding, self.dilation)
        return (Axis(size, kernel, stride, *pad, dilation) for size, kernel, stride, pad, dilation in fields)

    @property
    def output_size(self) -> Shape:
        return tuple(axis.output for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.input_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def is_pointwise(self) -> bool:
        """Whether this is a matrix product of the input's pixels, or of every stride-th one."""
        return self.taps == 1 and self.groups == 1 and not any(map(any, self.padding))

    @property
    def is_product(self) -> bool:
        """Whether this is a matrix product of all of the input's pixels."""
        return self.is_pointwise and max(self.strides) == 1
