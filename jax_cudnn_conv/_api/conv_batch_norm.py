"""A convolution and the batch norm after it, by the route that moves the least memory."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from .._fusion import gram
from .._fusion.norm_in_passes import Origin
from .._passes.base import Axes
from .._passes.conv import ConvPass, Epilogue
from .._primitive.primitive import run_pass
from .._primitive.sharding import split_by_batch
from . import arguments
from .arguments import ActivationLike, Ints, PaddingLike
from .batch_norm import Normalised, normalise, with_statistics
from .conv import checked_residual, data_and_kernel, forward_geometry, fused_pass, make_pass
from .conv_arguments import Window
from .norm_arguments import Norm, Vectors, checked_mask, checked_norm, checked_vectors

_LEAST_RECOMPUTED = 2**25
# Kernel sizes with their strides. Others are bound by arithmetic or by registers, and gain nothing.
_JOINED_WINDOWS = {(3, 1), (3, 2), (5, 2)}


def _joins(conv: ConvPass, x: Array, kernel: Array) -> bool:
    geometry, channels = conv.geometry, x.shape[-1]
    return (
        geometry.groups == channels == kernel.shape[-1]
        and channels % 2 == 0
        and geometry.square_window in _JOINED_WINDOWS
        and x.dtype.itemsize <= 4
        and conv.options.implementation in (None, "cuda")
    )


def _cheaper_to_recompute(x: Array, kernel: Array, rows: int) -> bool:
    """Whether the convolution makes a large result from next to nothing, as a U-Net's first one does."""
    outputs = rows * kernel.shape[-1]
    return outputs >= max(_LEAST_RECOMPUTED, 16 * x.size) and math.prod(kernel.shape[:-1]) <= 32


def _all_but_convolutions(primitive: Any, *_: Any, pass_: Any = None, **__: Any) -> bool:
    return not isinstance(pass_, ConvPass)


def _fastest_route(
    pass_: ConvPass,
    norm: Norm,
    x: Array,
    kernel: Array,
    vectors: Vectors,
    residual: Array | None,
    mask: Array | None,
) -> Normalised:
    """A fixed rule chooses, since the routes keep different things for the backward pass."""
    if vectors.mean is not None and vectors.var is not None and not norm.inplace:
        gain = vectors.scale * lax.rsqrt(vectors.var + norm.eps)
        kernel, gain = split_by_batch([Axes.SHARED] * 2, [kernel, gain])
        folded, shift = (kernel * gain).astype(x.dtype), vectors.bias - vectors.mean * gain
        return with_statistics(fused_pass(pass_, x, folded, shift, residual, norm.activation), vectors, None)
    rows = x.shape[0] * math.prod(pass_.geometry.output_size)
    if gram.applies(pass_, norm, x.dtype, mask) and gram.pays_off(rows, *kernel.shape[-2:]):
        y, moments = gram.conv_batch_norm(pass_, norm, x, kernel, vectors, residual)
        return with_statistics(y, vectors, moments)
    if _cheaper_to_recompute(x, kernel, rows) and not norm.inplace:

        def plain(x: Array, kernel: Array, *operands: Any) -> Normalised:
            return normalise(dataclasses.replace(norm, owns_x=True), run_pass(pass_, x, kernel)[0], *operands)

        return jax.checkpoint(plain, policy=_all_but_convolutions)(x, kernel, vectors, residual, mask)
    own_statistics = mask is None and vectors.mean is None and norm.options.implementation != "cudnn"
    z, *found = run_pass(dataclasses.replace(pass_, epilogue=Epilogue(moments=own_statistics)), x, kernel)
    joins = own_statistics and not norm.inplace and _joins(pass_, x, kernel)
    norm, origin = dataclasses.replace(norm, owns_x=True), Origin(pass_, x, kernel) if joins else None
    return normalise(norm, z, vectors, residual, mask, found[0] if found else None, origin)


def conv_batch_norm_with_count(
    x: ArrayLike,
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    alpha: float | None = None,
    inplace: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Normalised:
    layout, x, kernel = data_and_kernel("x", x, kernel, channels_first)
    dtype = arguments.float_type("x", x)
    geometry = forward_geometry(layout, x, Window.of(kernel.shape, strides, padding, dilation, groups))
    pass_ = make_pass("fprop", geometry, precision, implementation)
    norm, after = checked_norm(
        eps=eps,
        activation=activation,
        alpha=alpha,
        inplace=inplace,
        has_residual=residual is not None,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        options=pass_.options,
    )
    shape = pass_.results(x, kernel)[0].shape
    vectors = checked_vectors(shape[-1], dtype, scale, bias, mean, var)
    residual = checked_residual(layout, residual, shape, dtype)
    mask = checked_mask(mask, layout.data_shape_out(shape), int(layout.batched) if channels_first else -1)
    if mask is not None:
        mask = layout.data_in(mask)
    y, *statistics = _fastest_route(
        pass_, norm, x.astype(dtype), kernel.astype(dtype), vectors, residual, mask
    )
    return after(layout.data_out(y)), *statistics  # type: ignore[return-value]


def conv_batch_norm(
    x: ArrayLike,
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    alpha: float | None = None,
    inplace: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """`batch_norm(conv(x, kernel.astype(x.dtype)), ...)` by the fastest route: y, mean and variance.

    The bias, the residual and the activation are the norm's.
    """
    return conv_batch_norm_with_count(**locals())[:3]
