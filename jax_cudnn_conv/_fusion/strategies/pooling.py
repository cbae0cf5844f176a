"""A pool without a norm.

Max pooling commutes with a bias and with an activation that never falls, so those run on the pooled image.
The backward pass then keeps nothing of the convolution's size.
"""

import dataclasses
import functools
from typing import Any

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes, accumulator_type, spread
from ..._passes.norm import sum_per_channel
from ..._passes.pool import MaxPool
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.pool is not None and chain.norm is None


def _forward(pool: MaxPool, operands: Any) -> Any:
    y, winners = run_pass(pool, *operands)
    return (y, None), winners


def _backward(pool: MaxPool, winners: Array, dy: Array) -> list[Array | None]:
    (dx,) = run_pass(pool.backward(), dy, winners)
    return [dx, sum_per_channel(dy.astype(accumulator_type(dy.dtype))) if pool.biased else None]


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    z, pool = operands.x, chain.pool
    assert pool
    if chain.conv:  # The other parts of a concatenation come as a residual.
        conv = chain.with_epilogue(operands._replace(bias=None), IDENTITY)
        (z,) = run_pass(conv, z, operands.kernel, operands.residual)
    if not isinstance(pool, MaxPool):
        return Outcome(run_pass(pool, z))
    wide = accumulator_type(z.dtype)
    bias = None if operands.bias is None else operands.bias.astype(wide)
    # Before an activation it must not be rounded, and XLA's pass adds it for nothing.
    in_pool, later = (None, bias) if chain.activation else (bias, None)
    pool = dataclasses.replace(pool, biased=in_pool is not None)
    pooled = with_backward(functools.partial(_forward, pool), functools.partial(_backward, pool))
    y, _ = pooled(align([Axes.IMAGE, Axes.SHARED], [z, in_pool]))
    if later is not None:
        y = y.astype(wide) + spread(later, y)
    return Outcome([chain.activation(y).astype(z.dtype)])
