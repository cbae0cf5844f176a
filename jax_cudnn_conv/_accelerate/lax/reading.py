"""Reads one of lax's convolutions as the native pass that it stands for.

Along each spatial dimension, lax ties position p of the result to position q of `rhs` and i of `lhs` by

    window_stride * p + rhs_dilation * q - padding_before = lhs_dilation * i

A native pass ties its x, w and y by `stride * y + dilation * w - padding_before = x`. So any of lax's three
tensors can play the kernel w, and either of the other two can play x. Every such reading gives the same
values. Only the one that lax's autodiff had in mind is fast, and the layouts tell which that is.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from ..._api.conv import linear_pass
from ..._api.conv_arguments import is_absurd
from ..._passes.geometry import Axis, Geometry, Padding, Shape

# A kernel with no more taps than this may be larger than the feature map that it slides over.
_SMALL_KERNEL = 64


@dataclasses.dataclass(frozen=True)
class LaxWindow:
    """The parameters of `lax.conv_general_dilated_p` that say which values it computes."""

    window_strides: Shape
    padding: Padding
    lhs_dilation: Shape
    rhs_dilation: Shape
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int

    def is_absurd_over(self, lhs: Shape, rhs: Shape) -> bool:
        """lax never writes out its padding, or the zeros between dilated values, but a pass may have to."""
        (_, inputs, *of_lhs), (outputs, _, *of_rhs), _ = self.dimension_numbers
        given = tuple(lhs[axis] for axis in of_lhs)
        dilated = tuple((size - 1) * step + 1 for size, step in zip(given, self.lhs_dilation))
        kernel = tuple(rhs[axis] for axis in of_rhs)
        geometry = Geometry(dilated, kernel, self.window_strides, self.padding, self.rhs_dilation)
        return is_absurd(geometry, given, min(lhs[inputs], rhs[outputs]))


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """One of the three tensors.

    Each has two of the letters b (the result's batch), o (the result's features) and f (the contracted
    features), and shares one of them with each other tensor.
    """

    array: Array | None  # None for the result.
    axes: dict[str, int]
    grouped: str  # The letter whose axis has the group as its major part.
    spatial: Shape
    size: Shape
    step: Shape  # The factor of its position in the module's equation.

    @property
    def extent(self) -> Shape:
        return tuple(step * (size - 1) + 1 for size, step in zip(self.size, self.step))

    def shared_with(self, other: "_Tensor") -> str:
        (letter,) = self.axes.keys() & other.axes.keys()
        return letter


@dataclasses.dataclass(frozen=True)
class _Role:
    """How a tensor becomes x, w or y."""

    tensor: _Tensor
    order: Shape  # Its axes, in the native order.
    pixels: Shape = ()  # Those of its axes that stay split under explicit sharding.
    flipped: bool = False
    stuffed: bool = False  # The native x has no step of its own, so zeros go between its values.


def run_as_pass(
    lhs: Array, rhs: Array, window: LaxWindow, shape: Shape, precision: lax.PrecisionLike
) -> Array:
    """The convolution's result, of the given shape, from one native pass."""
    groups = window.feature_group_count * window.batch_group_count
    (x, w, y), before = _read(lhs, rhs, window, shape)
    dimensions = zip(x.tensor.extent, w.tensor.size, y.tensor.size, y.tensor.step, before, w.tensor.step)
    geometry = Geometry.of([_axis(*dimension) for dimension in dimensions], groups)
    if y.tensor.array is None:
        op, first, second, result = "fprop", x, w, y
    elif x.tensor.array is None:
        op, first, second, result = "dgrad", y, w, x
    else:
        op, first, second, result = "wgrad", x, y, w
    out = linear_pass(op, _to_native(first, groups), _to_native(second, groups), geometry, precision)
    return _from_native(out, result, groups)


def splits_channels(lhs: Array, rhs: Array, window: LaxWindow, result: Any) -> bool:
    """Whether explicit axes split the channels of x or y, which a pass would gather."""
    types = [jax.typeof(lhs), jax.typeof(rhs), result]
    if not any(any(of.sharding.spec) for of in types):
        return False
    (x, _, y), _ = _read(lhs, rhs, window, result.shape)
    specs = ((result if r.tensor.array is None else jax.typeof(r.tensor.array)).sharding.spec for r in (x, y))
    return any(spec[role.order[-1]] for spec, role in zip(specs, (x, y)))


def _read(lhs_array: Array, rhs_array: Array, window: LaxWindow, shape: Shape) -> tuple[list[_Role], Shape]:
    """The roles of x, w and y, and the native padding before each dimension."""

    def tensor(array: Array | None, spec: Sequence[int], letters: str, grouped: str, step: Shape) -> _Tensor:
        size = tuple((shape if array is None else array.shape)[axis] for axis in spec[2:])
        return _Tensor(array, dict(zip(letters, spec)), grouped, tuple(spec[2:]), size, step)

    lhs_spec, rhs_spec, out_spec = window.dimension_numbers
    by_batch = window.batch_group_count > 1
    lhs = tensor(lhs_array, lhs_spec, "bf", "b" if by_batch else "f", window.lhs_dilation)
    rhs = tensor(rhs_array, rhs_spec, "of", "o", window.rhs_dilation)
    out = tensor(None, out_spec, "bo", "o", window.window_strides)
    before = tuple(pair[0] for pair in window.padding)

    if by_batch or _fits(kernel=out, image=lhs, other=rhs):  # A filter gradient.
        return _assign(out, lhs, rhs, before)
    if _fits(kernel=lhs, image=out, other=rhs):
        # A filter gradient's own gradient, in which lax slides an activation over the kernel. Convolution
        # commutes, so the two change places once both are reversed.
        before = tuple(pad + i - q for pad, i, q in zip(before, lhs.extent, rhs.extent))
        lhs = dataclasses.replace(lhs, array=lax.rev(lhs_array, lhs.spatial))
        rhs = dataclasses.replace(rhs, array=lax.rev(rhs_array, rhs.spatial))
        return _assign(lhs, rhs, out, before)
    return _assign(rhs, lhs, out, before)


def _fits(kernel: _Tensor, image: _Tensor, other: _Tensor) -> bool:
    """Whether `image` and `other` look like two activations, and `kernel` like the kernel between them."""
    batch, channel = image.shared_with(other), image.shared_with(kernel)
    if not image.axes[batch] == other.axes[batch] < image.axes[channel]:
        return False
    # A forward convolution with its channels before its batch (CHWN) has just the same layouts.
    return math.prod(kernel.size) <= _SMALL_KERNEL or math.prod(kernel.extent) <= math.prod(other.extent)


def _assign(kernel: _Tensor, image: _Tensor, other: _Tensor, before: Shape) -> tuple[list[_Role], Shape]:
    """Picks x from `image`, whose position stands alone in the module's equation, and `other`."""
    image_is_dense, other_is_dense = (set(t.step) == {1} for t in (image, other))
    if image_is_dense != other_is_dense:
        flipped = other_is_dense
    else:
        # lax transposes a convolution by swapping the names of the kernel's two channel axes, so that
        # OIHW, OHWI and HWIO become IOHW, IHWO and HWOI.
        inputs, outputs = (kernel.axes[kernel.shared_with(t)] for t in (image, other))
        last = len(kernel.spatial) + 1
        flipped = inputs == 0 or (inputs == last and outputs != 0)
    x, y = (other, image) if flipped else (image, other)
    if flipped:
        before = tuple(extent - 1 - pad for extent, pad in zip(kernel.extent, before))

    def activation(t: _Tensor) -> _Role:
        batch, channel = t.axes[x.shared_with(y)], t.axes[t.shared_with(kernel)]
        stuffed = t is x and t.extent != t.size
        pixels = (batch, *t.spatial) if x.extent == x.size else (batch,)
        return _Role(t, (batch, *t.spatial, channel), pixels, stuffed=stuffed)

    channels = (kernel.axes[kernel.shared_with(t)] for t in (x, y))
    return [
        activation(x),
        _Role(kernel, (*kernel.spatial, *channels), flipped=flipped),
        activation(y),
    ], before


def _axis(x: int, w: int, y: int, stride: int, before: int, dilation: int) -> Axis:
    """A stride leaves a choice of padding at the end, and lax's gradients forget which was made.

    Choosing by rule gives all three passes of a layer one geometry.
    """
    after = stride * (y - 1) + dilation * (w - 1) + 1 - x - before
    return Axis(x, w, stride, before, after, dilation).balanced()


def _to_native(role: _Role, groups: int) -> Array:
    tensor = role.tensor
    assert tensor.array is not None
    grouped = tensor.axes[tensor.grouped]
    array = _move_groups(_keep_sharded(tensor.array, role.pixels), groups, grouped, role.order[-1])
    array = lax.transpose(array, role.order)
    if role.flipped:
        array = lax.rev(array, range(array.ndim - 2))
    if role.stuffed:
        array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, s - 1) for s in (1, *tensor.step, 1)])
    return array


def _from_native(array: Array, role: _Role, groups: int) -> Array:
    tensor = role.tensor
    if role.flipped:
        array = lax.rev(array, range(array.ndim - 2))
    if role.stuffed:
        array = lax.slice(array, (0,) * array.ndim, array.shape, (1, *tensor.step, 1))
    array = lax.transpose(array, [role.order.index(axis) for axis in range(array.ndim)])
    return _move_groups(array, groups, role.order[-1], tensor.axes[tensor.grouped])


def _move_groups(array: Array, groups: int, source: int, destination: int) -> Array:
    """Moves the group from the major part of one axis to the major part of another."""
    if groups == 1 or source == destination:
        return array
    array = _keep_sharded(array, ())
    split = array.reshape(*array.shape[:source], groups, -1, *array.shape[source + 1 :])
    return lax.collapse(jnp.moveaxis(split, source, destination), destination, destination + 2)


def _keep_sharded(array: Array, axes: Shape) -> Array:
    """Under explicit sharding, gathers every other axis, as the pass would: it cannot be reshaped split."""
    sharding = jax.typeof(array).sharding
    kept = tuple(names if i in axes else None for i, names in enumerate(sharding.spec))
    return (
        array if kept == tuple(sharding.spec) else jax.sharding.reshard(array, sharding.update(spec=P(*kept)))
    )
