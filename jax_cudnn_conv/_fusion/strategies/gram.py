"""Runs a widening 1x1 convolution and its batch norm as a Gram layer, which stores nothing between them."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._passes.base import Axes
from ..._passes.geometry import Axis, Geometry
from ..._primitive.sharding import align_images
from .. import gram_layer
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward


def takes(chain: Chain, operands: Operands) -> bool:
    """Only in bfloat16, which has lost already what sums of squares lose, and has the range for any gain."""
    conv, norm, options = chain.conv, chain.norm, chain.options
    if not (conv and norm and operands.kernel is not None) or operands.is_symbolic:
        return False
    rows = operands.x.shape[0] * math.prod(conv.geometry.output_size)
    return (
        conv.op == "fprop"
        and conv.geometry.is_pointwise
        and operands.x.dtype == jnp.bfloat16
        and (chain.activation.output_gives_slope or operands.residual is None)
        and not (norm.per_sample or norm.inplace or chain.gate or chain.pool or operands.mask is not None)
        and not options.implementation
        and not options.deterministic  # XLA picks the kernels of the small sums by timing.
        and pays_off(rows, *operands.kernel.shape[-2:])
    )


def pays_off(rows: int, channels_in: int, channels_out: int) -> bool:
    """Whether five passes over the output cost more than the products of channel-by-channel matrices."""
    return channels_out >= 2 * channels_in and rows >= 64 * channels_in and rows * channels_out >= 2**24


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    assert chain.conv and chain.norm
    x = lax.slice(operands.x, (0,) * operands.x.ndim, operands.x.shape, (1, *chain.conv.geometry.strides, 1))
    conv = dataclasses.replace(chain.conv, geometry=Geometry.of([Axis(size) for size in x.shape[1:-1]]))
    x, kernel, residual = align_images(
        [Axes.IMAGE, Axes.SHARED, Axes.IMAGE], [x, operands.kernel, operands.residual], operands.norm
    )
    has_residual = residual is not None

    def backward(kept: gram_layer.Kept, cotangents: Any) -> Operands:
        dy, dmoments = cotangents
        g, g_sum = gram_layer.through_activation(conv, chain.activation, has_residual, kept, dy)
        return gram_layer.backward(conv, has_residual, kept, g, g_sum, dmoments)

    forward = functools.partial(gram_layer.forward, conv, chain.norm, chain.activation)
    (y, moments), statistics = with_backward(forward, backward)(
        Operands([x], kernel, norm=operands.norm, residual=residual)
    )
    return Outcome([y], moments, statistics)
