"""Batch norm from its four passes, with the collectives between them: plain, in place or synchronised."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.activations import IDENTITY
from .._core.norm_passes import Apply, BackwardApply, BackwardReduce, Statistics, stack_rows
from .._primitives.passes import run_pass
from .._primitives.sharding import align, split_by_batch, vary_like, varying_axes
from .norm_arguments import Norm, Vectors

_LEAST_SCALE = 1e-30  # Keeps the division by scale finite when eps is 0.


def floored_scale(scale: Array, eps: float) -> Array:
    """The scale with its sign, and at least eps in magnitude. Its gradient is untouched, so 0 can learn."""
    floor = max(eps, _LEAST_SCALE)
    lifted = jnp.where(scale < 0, -floor, floor) + (scale - lax.stop_gradient(scale))
    return jnp.where(jnp.abs(scale) < floor, lifted, scale)


def _forward(
    norm: Norm, x: Array, vectors: Vectors, residual: Array | None, mask: Array | None, moments: Array | None
) -> tuple[tuple[Array, Array | None], Any]:
    scale, bias, mean, var = vectors
    count = None
    if mean is None or var is None:
        if moments is None:
            (moments,) = run_pass(Statistics(masked=mask is not None, options=norm.options), x, mask)
        if norm.peers:
            moments = norm.peers.merge_moments(moments)
        count, mean, var = moments
    inverse = lax.rsqrt(var + norm.eps)
    step = Apply(
        activation=norm.activation, residual=residual is not None, inplace=norm.inplace, options=norm.options
    )
    (y,) = run_pass(step, x, stack_rows([mean, inverse * scale, bias]), residual)
    # Without an activation a residual changes no slope, and its gradient is dy.
    kept_residual = residual if norm.activation else None
    present = None if residual is None else ()
    return (y, moments), (
        y if norm.inplace else x,
        kept_residual,
        present,
        mask,
        vectors,
        mean,
        inverse,
        count,
    )


def _backward(norm: Norm, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    source, residual, has_residual, mask, vectors, mean, inverse, count = saved
    dy, activation = cotangents[0], norm.activation
    gain = inverse * vectors.scale
    # `unit` turns the passes' deviation into the normalised x.
    center, unit = (vectors.bias, 1 / vectors.scale) if norm.inplace else (mean, inverse)
    rows = [center, gain, vectors.bias]
    shared = {"inplace": norm.inplace, "options": norm.options}

    added = residual is not None
    reduce = BackwardReduce(activation=activation, residual=added, gives_gradient=added, **shared)
    sums, *g = run_pass(reduce, dy, source, stack_rows(rows), residual)
    if g:
        dy, activation = g[0], IDENTITY

    dmean = dvar = None
    if count is None:
        dmean, dvar = -gain * sums[0], -0.5 * gain * inverse * unit * sums[1]
        slope = offset = jnp.zeros_like(gain)
    else:
        total = norm.peers.sum(sums) if norm.peers else sums
        weight = -gain / jnp.maximum(count, 1)
        slope, offset = weight * (total[1] * unit) * unit, weight * total[0]
        if varying_axes(sums) != varying_axes(vectors.scale):  # The peers share the parameters.
            sums = total

    apply = BackwardApply(activation=activation, masked=mask is not None, owns_x=norm.owns_x, **shared)
    (dx,) = run_pass(apply, dy, source, stack_rows([*rows, slope, offset]), mask)
    return dx, Vectors(sums[1] * unit, sums[0], dmean, dvar), None if has_residual is None else dy, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(norm: Norm, *operands: Any) -> tuple[Array, Array | None]:
    return _forward(norm, *operands)[0]


_normalise.defvjp(_forward, _backward)


def normalise_in_passes(
    norm: Norm, x: Array, vectors: Vectors, residual: Array | None, mask: Array | None, moments: Array | None
) -> tuple[Array, Array | None]:
    """y and the computed moments. `moments` are this device's, if a convolution has already found them."""
    if norm.inplace:
        vectors = vectors._replace(scale=floored_scale(vectors.scale, norm.eps))
    is_data = [True] * 3 + [False] * 5
    operands = split_by_batch(is_data, [x, residual, mask, moments, *vectors])
    given = Vectors(*operands[4:])
    synchronised = frozenset()
    if norm.peers and vectors.mean is None:
        synchronised = varying_axes(lax.axis_index(norm.peers.axis_name))
        if norm.peers.groups:
            operands[0] = vary_like(operands[0], synchronised)
    x, residual, mask, moments, *rest = align(is_data, operands)
    vectors = Vectors(*rest)
    parameter_axes = varying_axes(given.scale) | varying_axes(given.bias)
    if (
        norm.peers
        and not norm.peers.groups
        and synchronised <= varying_axes(x) - parameter_axes
        and synchronised
    ):
        # The backward collective already sums the parameters' gradients: casting them would add another.
        axes = varying_axes(x) - synchronised
        vectors = given._replace(scale=vary_like(given.scale, axes), bias=vary_like(given.bias, axes))
    if norm.options.forward_mode:
        return _forward(norm, x, vectors, residual, mask, moments)[0]
    return _normalise(norm, x, vectors, residual, mask, moments)
