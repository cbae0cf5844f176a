"""An activation with operands and no norm before it, as one pass each way that keeps only its input.

A convolution before it adds the bias and the residual in its epilogue. The pass back gives that bias's
gradient too, and adds the gradient of a skip connection that starts at the activation's input.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes
from ..._passes.conv import ConvPass
from ..._passes.learned_activation import Activate, ActivateBackward
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward


def supports(chain: Chain, operands: Operands) -> bool:
    return operands.activation is not None


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    assert operands.activation is not None
    activate = Activate(
        activation=chain.activation, per_sample=operands.activation.ndim == 3, options=chain.options
    )
    passes = _Passes(chain.conv and chain.with_epilogue(operands, IDENTITY), activate, chain.hands_on)
    arrays = align(
        [Axes.IMAGE, Axes.SHARED, Axes.SHARED, Axes.IMAGE, activate.vector_axes],
        [operands.x, operands.kernel, operands.bias, operands.residual, operands.activation],
    )
    (y, again), _ = with_backward(passes.forward, passes.backward)(arrays)
    return Outcome([y], x=again)


class _Kept(NamedTuple):
    z: Array  # The activation's input.
    vectors: Array
    of_conv: tuple[Array, Array] | None  # Its input and its kernel.


@dataclasses.dataclass(frozen=True)
class _Passes:
    conv: ConvPass | None
    activate: Activate
    hands_on: bool

    def forward(self, arrays: list[Any]) -> Any:
        x, kernel, bias, residual, vectors = arrays
        z = run_pass(self.conv, x, kernel, bias, residual)[0] if self.conv else x
        (y,) = run_pass(self.activate, z, vectors)
        return ((y, z if self.hands_on else None), None), _Kept(
            z, vectors, (x, kernel) if self.conv else None
        )

    def backward(self, kept: _Kept, cotangents: Any) -> list[Array | None]:
        (dy, dskip), activate = cotangents, self.activate
        backward = ActivateBackward(
            activation=activate.activation,
            per_sample=activate.per_sample,
            adds_skip=self.hands_on,
            options=activate.options,
        )
        dz, sums = run_pass(backward, dy, kept.z, kept.vectors, dskip)
        if not (self.conv and kept.of_conv):
            return [dz, None, None, None, sums[1:]]
        epilogue, dbias = self.conv.epilogue, None
        if epilogue.bias:
            dbias = sums[0].sum(0) if activate.per_sample else sums[0]
            dbias = dbias if epilogue.wide_bias else dbias.astype(dz.dtype)
        dx, dkernel = self.conv.operand_gradients(run_pass, *kept.of_conv, dz)
        return [dx, dkernel, dbias, dz if epilogue.residual else None, sums[1:]]
