"""Batch norm of a widening 1x1 convolution, from the Gram matrix of its narrow input.

The statistics of z = x w follow from those of x, so the norm folds into the kernel and the wide z is never
written, read or kept. The backward pass is written out because that of automatic differentiation rounds
two large, nearly equal terms to half precision before it subtracts them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._api.norm_arguments import Norm, Vectors
from .._passes.activations import IDENTITY, Activation
from .._passes.base import Axes, is_half
from .._passes.conv import ConvPass, Epilogue
from .._passes.geometry import Axis, Geometry
from .._passes.norm import Statistics, stack_rows
from .._primitive.primitive import run_pass
from .._primitive.sharding import align
from .activation_backward import through_activation_and_bias


def applies(pass_: ConvPass, norm: Norm, dtype: Any, mask: Array | None) -> bool:
    """Sums of squares lose to cancellation what half types have lost already, but float32 has not."""
    options = norm.options
    return (
        pass_.geometry.is_pointwise
        and is_half(dtype)
        and norm.activation.output_gives_slope
        and not (mask is not None or norm.inplace or norm.peers)
        and not (options.implementation or options.forward_mode)
        and not options.deterministic  # XLA picks the kernels of the small sums by timing.
    )


def pays_off(rows: int, channels_in: int, channels_out: int) -> bool:
    """Whether five passes over the output cost more than the products of channel-by-channel matrices."""
    return channels_out >= 2 * channels_in and rows >= 64 * channels_in and rows * channels_out >= 2**24


def _product(
    pass_: ConvPass,
    x: Array,
    matrix: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    activation: Activation = IDENTITY,
) -> Array:
    fused = dataclasses.replace(pass_, epilogue=Epilogue.of(x.dtype, bias, residual, activation))
    return run_pass(fused, x, matrix.reshape(*pass_.geometry.kernel_size, *matrix.shape), bias, residual)[0]


def _small_product(pass_: ConvPass, a: Array, b: Array) -> Array:
    """a @ b as a convolution, since XLA would spend seconds of compiling on tuning each shape of product."""
    pass_ = dataclasses.replace(pass_, geometry=Geometry.of([Axis(len(a))]))
    return _product(pass_, a[None], b)[0]


def _outer_sum(pass_: ConvPass, a: Array, b: Array) -> Array:
    (total,) = run_pass(dataclasses.replace(pass_, op="wgrad", wide=True), a, b)
    return total.reshape(total.shape[-2:])


def _forward(
    pass_: ConvPass, norm: Norm, x: Array, w: Array, scale: Array, bias: Array, residual: Array | None
) -> tuple[tuple[Array, Array], Any]:
    rows = max(1, math.prod(x.shape[:-1]))
    count, x_mean, _ = run_pass(Statistics(options=norm.options), x)[0]
    covariance = _outer_sum(pass_, x, x) / rows - jnp.outer(x_mean, x_mean)
    # Correlated channels need more of the covariance's bits than TF32 keeps, so it goes in as two terms.
    leading = lax.reduce_precision(covariance, exponent_bits=8, mantissa_bits=10)
    cov_w = _small_product(
        pass_, jnp.concatenate([leading, covariance - leading], 1), jnp.concatenate([w, w])
    )
    mean = (x_mean[:, None] * w).sum(0)
    # A variance below the rounding error of mean² is noise, and its inverse could overflow float16.
    var = jnp.maximum((cov_w * w).sum(0), jnp.finfo(w.dtype).eps * mean * mean)
    inverse = lax.rsqrt(var + norm.eps)
    folded = (w * (scale * inverse)).astype(x.dtype)
    y = _product(pass_, x, folded, bias - (x_mean[:, None] * folded).sum(0), residual, norm.activation)
    moments = stack_rows([jnp.broadcast_to(count[0], mean.shape), mean, var])
    has_residual = None if residual is None else ()
    return (y, moments), (
        x,
        w,
        scale,
        x_mean,
        cov_w,
        inverse,
        folded,
        y if norm.activation else None,
        has_residual,
    )


def _backward(pass_: ConvPass, norm: Norm, saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
    x, w, scale, x_mean, cov_w, inverse, folded, y, has_residual = saved
    rows = max(1, math.prod(x.shape[:-1]))
    g, dbias = through_activation_and_bias(
        norm.activation, y, cotangents[0], has_residual is not None, norm.options
    )
    cross = _outer_sum(pass_, x, g) - jnp.outer(x_mean, dbias)
    dscale = inverse * (w * cross).sum(0)
    twice_dvar = -scale * inverse * inverse * dscale
    through_variance = _small_product(pass_, w * (twice_dvar / rows), w.T).astype(x.dtype)
    shift = -(folded * dbias).sum(1) / rows - (x_mean[:, None] * through_variance).sum(0)
    dx = _product(pass_, g, folded.T, residual=_product(pass_, x, through_variance, shift))
    return (
        dx,
        cross * (scale * inverse) + cov_w * twice_dvar,
        dscale,
        dbias,
        None if has_residual is None else g,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gram(pass_: ConvPass, norm: Norm, *operands: Any) -> tuple[Array, Array]:
    return _forward(pass_, norm, *operands)[0]


_gram.defvjp(_forward, _backward)


def conv_batch_norm(
    pass_: ConvPass, norm: Norm, x: Array, kernel: Array, vectors: Vectors, residual: Array | None
) -> tuple[Array, Array]:
    """y and its moments before the norm."""
    x = lax.slice(x, (0,) * x.ndim, x.shape, (1, *pass_.geometry.strides, 1))
    pass_ = dataclasses.replace(pass_, geometry=Geometry.of([Axis(size) for size in x.shape[1:-1]]))
    w = kernel.reshape(kernel.shape[-2:]).astype(vectors.scale.dtype)
    operands = align(
        [Axes.IMAGE, *[Axes.SHARED] * 3, Axes.IMAGE], [x, w, vectors.scale, vectors.bias, residual]
    )
    return _gram(pass_, norm, *operands)
