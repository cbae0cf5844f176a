"""A convolution with its bias, residual and activation in the same pass."""

import dataclasses
import functools
from typing import Any

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes, accumulator_type
from ..._passes.conv import ConvPass
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from .. import kernel_gradient
from ..activation_backward import through_activation, through_activation_and_bias
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.norm is None


def _value(pass_: ConvPass, operands: Any) -> tuple[Array, Array | None]:
    y, *measured = run_pass(pass_, *operands)
    return y, measured[0] if measured else None


def _forward(pass_: ConvPass, operands: Any) -> Any:
    activation, (x, kernel, *_) = pass_.epilogue.activation, operands
    if activation.output_gives_slope:
        y, measured = _value(pass_, operands)
        return (y, measured), (x, kernel, y if activation else None)
    linear = dataclasses.replace(pass_.epilogue, activation=IDENTITY)
    (before,) = run_pass(dataclasses.replace(pass_, epilogue=linear), *operands)
    y = activation(before.astype(accumulator_type(x.dtype))).astype(x.dtype)
    return (y, None), (x, kernel, before)


def _backward(pass_: ConvPass, kept: Any, dy: Array) -> Any:
    (x, kernel, gives_slope), epilogue = kept, pass_.epilogue
    if epilogue.bias and gives_slope is None:
        g, (dkernel, dbias) = dy, kernel_gradient.with_bias(pass_, x, kernel, dy)
    elif epilogue.bias:
        g, dbias = through_activation_and_bias(
            epilogue.activation, gives_slope, dy, epilogue.residual, pass_.options
        )
        dkernel = pass_.operand_gradient(run_pass, 1, x, g)
    else:
        g, dbias = through_activation(epilogue.activation, gives_slope, dy), None
        dkernel = pass_.operand_gradient(run_pass, 1, x, g)
    if dbias is not None and not epilogue.wide_bias:
        dbias = dbias.astype(dy.dtype)
    dx = pass_.operand_gradient(run_pass, 0, kernel, g)
    return [dx, dkernel, dbias, g if epilogue.residual else None]


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    pass_ = chain.with_epilogue(operands, chain.activation)
    convolve = with_backward(
        functools.partial(_forward, pass_),
        functools.partial(_backward, pass_),
        functools.partial(_value, pass_),
    )
    arrays = [operands.x, operands.kernel, operands.bias, operands.residual]
    y, measured = convolve(align([Axes.IMAGE, Axes.SHARED, Axes.SHARED, Axes.IMAGE], arrays))
    return Outcome([y], measured=measured)
