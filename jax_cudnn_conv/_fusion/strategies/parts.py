"""A convolution or a norm of a concatenation, without the concatenation.

A convolution becomes a sum of one for each part. A norm shares only its small arithmetic among the parts.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._passes.base import Axes
from ..._passes.conv import ConvPass
from ..._passes.norm import Apply, BackwardApply, BackwardReduce
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align_images
from ..._tuning import outlook
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import differentiated_as, with_backward
from . import fold

_LEAST_CHANNELS = 64  # With fewer, cuDNN leaves part of a tile idle. Our kernels need half as many.


def supports(chain: Chain, operands: Operands) -> bool:
    return len(operands.inputs) > 1


def _is_wide_enough(conv: ConvPass, x: Any, kernel: Any) -> bool:
    channels = x.shape[-1]
    if channels >= _LEAST_CHANNELS:
        return True
    own = jax.ShapeDtypeStruct((*kernel.shape[:-2], channels, kernel.shape[-1]), kernel.dtype)
    return (
        conv.op == "fprop" and 2 * channels >= _LEAST_CHANNELS and outlook.favours_own_kernels(conv, x, own)
    )


def pays_off(chain: Chain, operands: Operands) -> bool:
    """Whether keeping the parts apart moves less memory than joining them."""
    if chain.conv is None:
        is_plain = not (chain.gate or chain.pool) and operands.residual is None and operands.mask is None
        return bool(chain.norm and chain.norm.uses_moments and is_plain)
    parts = operands.inputs
    if chain.upsampling or chain.conv.geometry.groups > 1:
        return False
    if not all(_is_wide_enough(chain.conv, x, operands.kernel) for x in parts):
        return False
    # Joining copies the parts in both directions. Each further part writes and reads the result likewise.
    result = chain.conv.results(parts[0], operands.kernel)[0]
    return (len(parts) - 1) * math.prod(result.shape) < sum(math.prod(x.shape) for x in parts)


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    if _folds(chain, operands):
        y, _ = differentiated_as(
            lambda operands: (_folded_sum(chain, operands), None),
            lambda operands: (_sum_of_convolutions(chain, operands, run_chain).y, None),
        )(operands)
        return Outcome([y])
    if chain.conv:
        return _sum_of_convolutions(chain, operands, run_chain)
    parts = align_images([Axes.IMAGE] * len(operands.inputs), operands.inputs, operands.norm)
    normalise = with_backward(functools.partial(_forward, chain), functools.partial(_backward, chain))
    (ys, moments), statistics = normalise((parts, operands.norm))
    return Outcome(ys, moments, statistics)


def _split(values: Array, parts: Any, axis: int = -1) -> list[Array]:
    return jnp.split(values, list(itertools.accumulate(part.shape[-1] for part in parts[:-1])), axis)


def _of_each_part(chain: Chain, operands: Operands) -> list[Operands]:
    assert chain.conv and operands.kernel is not None
    kernels = _split(operands.kernel, operands.inputs, -2 if chain.conv.op == "fprop" else -1)
    return [Operands([x], kernel) for x, kernel in zip(operands.inputs, kernels)]


def _folds(chain: Chain, operands: Operands) -> bool:
    """In float16 a scaled part could overflow where the norm's result does not."""
    return fold.supports(chain, operands) and operands.inputs[0].dtype != jnp.float16


def _folded_sum(chain: Chain, operands: Operands) -> Array:
    """Each part takes a fixed norm's scale, and the last one its bias and the activation too."""
    assert chain.norm
    *earlier, last = _of_each_part(chain, operands)
    scale, bias = fold.scale_and_bias(chain.norm, operands.norm)
    total = operands.residual
    for part in earlier:
        scaling = fold.with_epilogue(chain.without("activation"), part._replace(residual=total))
        (total,) = run_pass(scaling, part.x, part.kernel, scale, jnp.zeros_like(bias), total)
    pass_, others = fold.as_pass(chain, last._replace(norm=operands.norm, residual=total))
    return run_pass(pass_, last.x, *others)[0]


def _sum_of_convolutions(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    *earlier, last = _of_each_part(chain, operands)
    linear, total = Chain(chain.options, conv=chain.conv), None if chain.norm else operands.residual
    for part in earlier:
        total = run_chain(linear, part._replace(residual=total)).y
    if chain.norm:
        measures = chain.norm if chain.norm.uses_moments else None
        z = run_chain(dataclasses.replace(linear, measures=measures), last._replace(residual=total))
        return run_chain(chain.without("conv"), operands.after_conv(z.y, z.measured))
    return run_chain(chain, last._replace(bias=operands.bias, residual=total))


def _settings(chain: Chain) -> dict[str, Any]:
    assert chain.norm
    return {"per_sample": chain.norm.per_sample, "options": chain.options}


def _forward(chain: Chain, operands: Any) -> Any:
    assert chain.norm
    parts, parameters = operands
    moments = jnp.concatenate([chain.norm.moments_of(x, chain.options) for x in parts], -1)
    coefficients, statistics = chain.norm.linearised(parts[0], moments, parameters)
    apply = Apply(activation=chain.activation, **_settings(chain))
    ys = [run_pass(apply, x, rows)[0] for x, rows in zip(parts, _split(coefficients.rows, parts))]
    return ((ys, moments), statistics), (parts, coefficients)


def _backward(chain: Chain, kept: Any, cotangents: Any) -> Any:
    (parts, coefficients), (dys, dmoments) = kept, cotangents
    by_part = list(zip(dys, parts, _split(coefficients.rows, parts)))
    reduce = BackwardReduce(activation=chain.activation, **_settings(chain))
    sums = jnp.concatenate([run_pass(reduce, *operands)[0] for operands in by_part], -1)
    correction, dparameters = coefficients.backward(sums, dmoments)
    apply = BackwardApply(activation=chain.activation, **_settings(chain))
    dxs = [run_pass(apply, *operands, own)[0] for operands, own in zip(by_part, _split(correction, parts))]
    return dxs, dparameters
