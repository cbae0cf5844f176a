"""Batch norm from cuDNN's whole-batch graphs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._api.norm_arguments import Norm, Vectors
from .._base.errors import UnsupportedError
from .._passes.activations import IDENTITY
from .._passes.base import Axes
from .._passes.norm import stack_rows
from .._passes.whole_norm import WholeBackward, WholeForward, WholeInference
from .._primitive.primitive import run_pass
from .._primitive.sharding import align


def _fusible(norm: Norm) -> bool:
    return norm.activation.name == "relu"


def _training_forward(norm: Norm, x: Array, scale: Array, bias: Array, residual: Array | None) -> Any:
    activation = norm.activation if _fusible(norm) else IDENTITY
    pass_ = WholeForward(
        eps=norm.eps, activation=activation, residual=residual is not None, options=norm.options
    )
    y, mean, inverse = run_pass(pass_, x, scale, bias, residual)
    return (y, mean, inverse), (
        x,
        scale,
        mean,
        inverse,
        y if activation else None,
        None if residual is None else (),
    )


def _training_backward(norm: Norm, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    x, scale, mean, inverse, y, has_residual = saved
    g = cotangents[0] if y is None else norm.activation.gradient_from_output(y, cotangents[0])
    gradients = run_pass(WholeBackward(options=norm.options), g, x, scale, mean, inverse)
    return *gradients, None if has_residual is None else g


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _training(norm: Norm, *operands: Any) -> tuple[Array, Array, Array]:
    return _training_forward(norm, *operands)[0]


_training.defvjp(_training_forward, _training_backward)


def _given_forward(norm: Norm, *operands: Array) -> tuple[Array, Any]:
    return run_pass(WholeInference(options=norm.options), *operands)[0], operands


def _given_backward(norm: Norm, saved: Any, dy: Array) -> tuple[Array, ...]:
    x, mean, inverse, scale, _ = saved
    zero, one = jnp.zeros_like(mean), jnp.ones_like(mean)
    (dx,) = run_pass(WholeInference(options=norm.options), dy, zero, inverse, scale, zero)
    # With a deviation of 1, cuDNN's gradient of the scale is the sum of dy (x - mean).
    _, cross, dbias = run_pass(WholeBackward(options=norm.options), dy, x, scale, mean, one)
    return dx, -dbias * inverse * scale, cross * scale, cross * inverse, dbias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _given(norm: Norm, *operands: Array) -> Array:
    return _given_forward(norm, *operands)[0]


_given.defvjp(_given_forward, _given_backward)


def _finish(norm: Norm, y: Array, residual: Array | None, wide: Any) -> Array:
    return norm.activation(y.astype(wide) if residual is None else y.astype(wide) + residual).astype(y.dtype)


def normalise_on_cudnn(
    norm: Norm, x: Array, vectors: Vectors, residual: Array | None, mask: Array | None
) -> tuple[Array, Array | None]:
    """y and the computed moments."""
    for feature, used in (("mask", mask is not None), ("axis_name", norm.peers), ("inplace", norm.inplace)):
        if used:
            raise UnsupportedError(f"cuDNN's batch norm has no {feature}; use implementation='cuda' or None")
    plain = norm.options.forward_mode
    x, residual, scale, bias, mean, var = align([Axes.SHARED] * 6, [x, residual, *vectors])
    if mean is not None:
        given = (norm, x, mean, lax.rsqrt(var + norm.eps), scale, bias)
        y = _given_forward(*given)[0] if plain else _given(*given)
        return _finish(norm, y, residual, scale.dtype), None
    operands = (norm, x, scale, bias, residual if _fusible(norm) else None)
    y, mean, inverse = _training_forward(*operands)[0] if plain else _training(*operands)
    moments = stack_rows(
        [jnp.full_like(mean, math.prod(x.shape[:-1])), mean, jnp.maximum(inverse**-2 - norm.eps, 0)]
    )
    return y if _fusible(norm) else _finish(norm, y, residual, scale.dtype), moments
