"""Batch norm from its four passes, with the collectives between them: plain, in place or synchronised."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._api.norm_arguments import Norm, Vectors
from .._passes.activations import IDENTITY
from .._passes.base import Axes
from .._passes.conv import ConvPass
from .._passes.depthwise_backward import DepthwiseBackward
from .._passes.norm import Apply, BackwardApply, BackwardReduce, Statistics, stack_rows
from .._primitive.primitive import run_pass
from .._primitive.sharding import align, split_by_batch, vary_like, varying_axes

_LEAST_SCALE = 1e-30  # Keeps the division by scale finite when eps is 0.


def floored_scale(scale: Array, eps: float) -> Array:
    """The scale with its sign, and at least eps in magnitude. Its gradient is untouched, so 0 can learn."""
    floor = max(eps, _LEAST_SCALE)
    lifted = jnp.where(scale < 0, -floor, floor) + (scale - lax.stop_gradient(scale))
    return jnp.where(jnp.abs(scale) < floor, lifted, scale)


class Origin(NamedTuple):
    """The depthwise convolution that made the norm's input, for the backward pass to go through as well."""

    pass_: ConvPass
    x: Array
    kernel: Array


class _Saved(NamedTuple):
    source: Array  # x, or y in place.
    rows: Array
    inverse: Array
    unit: Array  # Turns the backward passes' deviation into the normalised x.
    residual: Array | None  # Kept only if it changes an activation's slope.
    mask: Array | None
    conv_operands: Sequence[Array]


@dataclasses.dataclass(frozen=True)
class _Form:
    """What the backward pass must know of the operands that it does not keep."""

    norm: Norm
    training: bool
    has_residual: bool
    peers_share_parameters: bool
    conv: ConvPass | None


def _forward(
    form: _Form,
    x: Array,
    vectors: Vectors,
    residual: Array | None,
    mask: Array | None,
    moments: Array | None,
    conv_operands: Sequence[Array],
) -> tuple[tuple[Array, Array | None], _Saved]:
    norm, (scale, bias, mean, var), count = form.norm, vectors, 1.0
    if mean is None or var is None:
        if moments is None:
            (moments,) = run_pass(Statistics(masked=mask is not None, options=norm.options), x, mask)
        if norm.peers:
            moments = norm.peers.merge_moments(moments)
        count, mean, var = moments  # type: ignore[assignment]
    inverse = lax.rsqrt(var + norm.eps)
    gain, unit = inverse * scale, 1 / scale if norm.inplace else inverse
    weight = -gain / jnp.maximum(count, 1)
    rows = stack_rows([mean, gain, bias, weight, weight * unit * unit])
    pass_ = Apply(
        activation=norm.activation, residual=form.has_residual, inplace=norm.inplace, options=norm.options
    )
    (y,) = run_pass(pass_, x, rows, residual)
    source = y if norm.inplace else x
    return (y, moments), _Saved(
        source, rows, inverse, unit, residual if norm.activation else None, mask, conv_operands
    )


def _backward(form: _Form, saved: _Saved, cotangents: Any) -> tuple[Any, ...]:
    source, rows, inverse, unit, residual, mask, conv_operands = saved
    norm, dy, activation = form.norm, cotangents[0], form.norm.activation
    shared: dict[str, Any] = {"inplace": norm.inplace, "options": norm.options}

    added = residual is not None
    reduce = BackwardReduce(activation=activation, residual=added, gives_gradient=added, **shared)
    sums, *g = run_pass(reduce, dy, source, rows, residual)
    if g:
        dy, activation = g[0], IDENTITY

    dmean = dvar = None
    if form.training:
        total = norm.peers.sum(sums) if norm.peers else sums
        sums = total if form.peers_share_parameters else sums
    else:
        total = jnp.zeros_like(sums)
        dmean, dvar = -rows[1] * sums[0], -0.5 * rows[1] * inverse * unit * sums[1]

    dx, of_conv = None, []
    if form.conv:  # No gradient reaches the convolution's result, so its own backward passes never run.
        joined = DepthwiseBackward(conv=form.conv, activation=activation, options=norm.options)
        of_conv = run_pass(joined, dy, source, rows, total, *conv_operands)
    else:
        apply = BackwardApply(activation=activation, masked=mask is not None, owns_x=norm.owns_x, **shared)
        (dx,) = run_pass(apply, dy, source, rows, total, mask)
    dvectors = Vectors(sums[1] * unit, sums[0], dmean, dvar)
    return dx, dvectors, dy if form.has_residual else None, None, None, of_conv


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise(form: _Form, *operands: Any) -> tuple[Array, Array | None]:
    return _forward(form, *operands)[0]


_normalise.defvjp(_forward, _backward)


def normalise_in_passes(
    norm: Norm,
    x: Array,
    vectors: Vectors,
    residual: Array | None,
    mask: Array | None,
    moments: Array | None,
    origin: Origin | None = None,
) -> tuple[Array, Array | None]:
    """y and the computed moments. `moments` are this device's, if a convolution has already found them."""
    if norm.inplace:
        vectors = vectors._replace(scale=floored_scale(vectors.scale, norm.eps))
    axes_of = [Axes.IMAGE] * 3 + [Axes.SHARED] * 5
    operands = split_by_batch(axes_of, [x, residual, mask, moments, *vectors])
    given = Vectors(*operands[4:])
    synchronised: frozenset[Any] = frozenset()
    if norm.peers and vectors.mean is None:
        synchronised = varying_axes(lax.axis_index(norm.peers.axis_name))
        if norm.peers.groups:
            operands[0] = vary_like(operands[0], synchronised)
    x, residual, mask, moments, *rest = align(axes_of, operands)
    vectors = Vectors(*rest)
    unshared = varying_axes(given.scale) | varying_axes(given.bias)
    whole_axes = bool(synchronised and norm.peers and not norm.peers.groups)
    shared = whole_axes and synchronised <= varying_axes(x) - unshared
    if shared:  # The backward collective already sums the parameters' gradients: a cast would add another.
        axes = varying_axes(x) - synchronised
        vectors = given._replace(scale=vary_like(given.scale, axes), bias=vary_like(given.bias, axes))
    form = _Form(norm, vectors.mean is None, residual is not None, shared, origin.pass_ if origin else None)
    conv_operands = (
        align([Axes.IMAGE, Axes.IMAGE, Axes.SHARED], [x, origin.x, origin.kernel])[1:] if origin else []
    )
    if norm.options.forward_mode:
        return _forward(form, x, vectors, residual, mask, moments, conv_operands)[0]
    return _normalise(form, x, vectors, residual, mask, moments, conv_operands)
