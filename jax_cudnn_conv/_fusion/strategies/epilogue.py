"""A convolution with its bias, residual and activation in the same pass."""

import dataclasses
from typing import Any

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes, accumulator_type
from ..._passes.conv import ConvPass
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from ..._tuning import outlook
from .. import kernel_gradient
from ..activation_backward import through_activation, through_activation_and_bias
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.norm is None


def can_hand_on(chain: Chain, operands: Operands) -> bool:
    """Whether dgrad can add a further gradient of the chain's input for less than XLA can."""
    conv = chain.conv
    if not (conv and conv.op == "fprop" and len(operands.inputs) == 1) or chain.activation.operand_count:
        return False
    is_plain = (
        chain.without("conv", "activation", "measures") == Chain(chain.options) and not operands.further
    )
    return is_plain and outlook.favours_adding_in_dgrad(conv, operands.x, operands.kernel)


@dataclasses.dataclass(frozen=True)
class _Passes:
    conv: ConvPass
    hands_on: bool

    def _results(self, y: Array, operands: Any) -> tuple[Array, Array | None]:
        return y, operands[0] if self.hands_on else None

    def value(self, operands: Any) -> Any:
        y, *measured = run_pass(self.conv, *operands)
        return self._results(y, operands), measured[0] if measured else None

    def forward(self, operands: Any) -> Any:
        activation, (x, kernel, *_) = self.conv.epilogue.activation, operands
        if activation.output_gives_slope:
            results, measured = self.value(operands)
            return (results, measured), (x, kernel, results[0] if activation else None)
        linear = dataclasses.replace(self.conv.epilogue, activation=IDENTITY)
        (before,) = run_pass(dataclasses.replace(self.conv, epilogue=linear), *operands)
        y = activation(before.astype(accumulator_type(x.dtype))).astype(x.dtype)
        return (self._results(y, operands), None), (x, kernel, before)

    def backward(self, kept: Any, cotangents: Any) -> Any:
        (x, kernel, gives_slope), (dy, dskip), conv = kept, cotangents, self.conv
        epilogue = conv.epilogue
        if epilogue.bias and gives_slope is None:
            g, (dkernel, dbias) = dy, kernel_gradient.with_bias(conv, x, kernel, dy)
        elif epilogue.bias:
            g, dbias = through_activation_and_bias(
                epilogue.activation, gives_slope, dy, epilogue.residual, conv.options
            )
            dkernel = conv.operand_gradient(run_pass, 1, x, g)
        else:
            g, dbias = through_activation(epilogue.activation, gives_slope, dy), None
            dkernel = conv.operand_gradient(run_pass, 1, x, g)
        if dbias is not None and not epilogue.wide_bias:
            dbias = dbias.astype(dy.dtype)
        dx = conv.input_gradient(run_pass, kernel, g, dskip)
        return [dx, dkernel.astype(kernel.dtype), dbias, g if epilogue.residual else None]


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    passes = _Passes(chain.with_epilogue(operands, chain.activation), chain.hands_on)
    convolve = with_backward(passes.forward, passes.backward, passes.value)
    arrays = [operands.x, operands.kernel, operands.bias, operands.residual]
    (y, again), measured = convolve(align([Axes.IMAGE, Axes.SHARED, Axes.SHARED, Axes.IMAGE], arrays))
    return Outcome([y], measured=measured, x=again)
