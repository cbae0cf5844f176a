"""Runs in float32 what was fused for bfloat16, so that fusions for half types can be compared closely."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_cudnn_conv._passes.box_sum import BoxSum
from jax_cudnn_conv._passes.channel_norm import ChannelNorm
from jax_cudnn_conv._passes.joined.measured_box_sum import MeasuredBoxSum
from jax_cudnn_conv._primitive.parameters import Kernels

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "jcc_call", "remat2", "checkpoint")


def in_half(values):
    return [jnp.asarray(value).astype(jnp.bfloat16) for value in values]


def _wide(value):
    if isinstance(value, np.dtype):
        return np.dtype(np.float32) if value == jnp.bfloat16 else value
    if isinstance(value, BoxSum | ChannelNorm | Kernels):
        return dataclasses.replace(value, dtype=_wide(value.dtype))
    if isinstance(value, MeasuredBoxSum):
        return dataclasses.replace(value, box=_wide(value.box))
    return value.astype(np.float32) if getattr(value, "dtype", None) == jnp.bfloat16 else value


def _apply(eqn, operands):
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "jcc_tangent":
        inside = jax.make_jaxpr(functools.partial(eqn.primitive.impl, **params))
        return _evaluate(inside(*(operand.aval for operand in eqn.invars)), operands)
    if name == "scatter-add":  # Its sum is a program for the half type.
        return [jax.lax.scatter_add(*operands, params["dimension_numbers"], mode=params["mode"])]
    if name == "reduce_precision":
        return operands
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **{key: _wide(param) for key, param in params.items()})
    return results if eqn.primitive.multiple_results else [results]


def _evaluate(traced, arguments):
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(_wide, [*constants, *arguments]), strict=True))

    def read(atom):
        return values[atom] if isinstance(atom, core.Var) else _wide(np.asarray(atom.val, atom.aval.dtype))

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.outvars))


def widened(f):
    """`f` is traced on bfloat16. Put any transformation inside it."""

    def run(*args):
        traced, results = jax.make_jaxpr(f, return_shape=True)(*in_half(args))
        return jax.tree.unflatten(jax.tree.structure(results), _evaluate(traced, args))

    return run
