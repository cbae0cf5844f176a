"""Derivatives of passes.

The three passes of a convolution are bilinear and each transposes into the other two, which gives every
order of derivative natively. A batch-norm pass is differentiated only beyond first order, through its twin.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from .._passes.activations import IDENTITY
from .._passes.base import accumulator_type
from .._passes.conv import ROLES, ConvPass
from .._passes.norm import moments

RunPass = Callable[..., list[Array]]
_PASS_THAT_GIVES = {roles[2]: op for op, roles in ROLES.items()}


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def tangents_of(
    definition: Callable[..., list[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> list[Array]:
    moving = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]

    def of_moving(*values: Array) -> list[Array]:
        moved = dict(zip(moving, values))
        return definition(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])[1]


def conv_tangents(
    run: RunPass, pass_: ConvPass, outs: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any]
) -> list[Array]:
    (a, b, *_), (da, db, *addends), out = primals, tangents, outs[0]
    terms = [run(pass_.bare(), *pair)[0] for pair in ((da, b), (a, db)) if not any(map(_is_zero, pair))]
    terms += [addend for addend in addends if not _is_zero(addend)]
    if addends:  # So that the bias's gradient is summed in the accumulator's type.
        terms = [term.astype(accumulator_type(out.dtype)) for term in terms]
    tangent = sum(terms[1:], terms[0]).astype(out.dtype)
    if tangent.shape != out.shape:
        tangent += jnp.zeros_like(out)
    activation = pass_.epilogue.activation
    if activation.output_gives_slope:
        tangent = activation.gradient_from_output(out, tangent)
    else:
        linear = dataclasses.replace(pass_.epilogue, activation=IDENTITY)
        tangent = activation.gradient(run(dataclasses.replace(pass_, epilogue=linear), *primals)[0], tangent)
    return [tangent, jax.jvp(moments, (out,), (tangent,))[1]] if pass_.epilogue.moments else [tangent]


def operand_gradient(run: RunPass, pass_: ConvPass, index: int, other: Array, cotangent: Array) -> Array:
    """The gradient of the first or the second operand, from the other one and the result's gradient."""
    roles = ROLES[pass_.op]
    known = {roles[1 - index]: other, roles[2]: cotangent.astype(other.dtype)}
    op = _PASS_THAT_GIVES[roles[index]]
    return run(pass_.bare(op), *(known[role] for role in ROLES[op][:2]))[0]


def conv_transposes(run: RunPass, cotangents: Sequence[Any], *operands: Any, pass_: ConvPass) -> list[Any]:
    (cotangent,) = cotangents
    return [
        operand_gradient(run, pass_, i, operands[1 - i], cotangent)
        if ad.is_undefined_primal(operand) and not _is_zero(cotangent)
        else None
        for i, operand in enumerate(operands)
    ]
