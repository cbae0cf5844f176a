"""A convolution that applies the norm and activation before it as it loads its input.

The activated image is never stored. Backwards, dgrad takes the norm's sums or goes through the activation,
and wgrad takes the bias's gradient.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes, accumulator_type
from ..._passes.conv import ConvPass
from ..._passes.norm import BackwardApply
from ..._passes.prologue import PrologueDgrad, PrologueFprop, PrologueWgrad
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align_images
from ..._tuning import dispatch
from ..activation_backward import through_activation
from ..chain import Chain, Operands, Outcome, Prologue, RunChain
from ..differentiation import with_backward
from ..norms import Coefficients

ACTIVATIONS = ("identity", "relu", "relu6", "leaky_relu", "silu")  # Those that the kernels have.
_MOST_CHANNELS = 64


def pays_off(chain: Chain, operands: Operands) -> bool:
    """Only our own kernels have a prologue, so they must be about the best for all three passes anyway."""
    if not chain.conv or chain.conv.op != "fprop" or chain.upsampling or len(operands.inputs) > 1:
        return False
    if chain.norm and not chain.norm.uses_moments:  # The epilogue of `fold` gains as much.
        return False
    assert operands.kernel is not None
    # Otherwise the kernels fetch a pixel several times, and its prologue costs more than a pass of its own.
    geometry, channels = chain.conv.geometry, operands.kernel.shape[-2:]
    is_flat = geometry.rank < 3 or geometry.kernel_size[0] == 1
    fetches_once = is_flat and max(geometry.strides) == 1 and max(channels) <= _MOST_CHANNELS
    return fetches_once and dispatch.favours_own_kernels(chain.conv, operands.x, operands.kernel)


def takes(chain: Chain, operands: Operands) -> bool:
    return chain.prologue is not None


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    assert chain.prologue
    if chain.norm or chain.pool:
        head = Chain(chain.options, conv=chain.conv, prologue=chain.prologue, measures=chain.norm)
        z = run_chain(head, operands._replace(bias=None, residual=None, norm=None, gate=None))
        outcome = run_chain(chain.without("prologue", "conv"), operands.after_conv(z.y, z.measured))
        return outcome._replace(prologue_moments=z.prologue_moments, x=z.x)

    x, kernel, bias, residual = align_images(
        [Axes.IMAGE, Axes.SHARED, Axes.SHARED, Axes.IMAGE],
        [operands.x, operands.kernel, operands.bias, operands.residual],
        operands.prologue,
    )
    in_epilogue = chain.activation.output_gives_slope and chain.activation.name in ACTIVATIONS
    passes = _Passes(
        chain.prologue, chain.with_epilogue(operands, chain.activation if in_epilogue else IDENTITY)
    )
    (y, moments, again), measured = with_backward(passes.forward, passes.backward)(
        operands._replace(inputs=[x], kernel=kernel, bias=bias, residual=residual)
    )
    if not in_epilogue:
        y = chain.activation(y.astype(accumulator_type(y.dtype))).astype(y.dtype)
    return Outcome([y], measured=measured, prologue_moments=moments, x=again)


class _Kept(NamedTuple):
    x: Array
    kernel: Array
    coefficients: Coefficients | None
    y: Array | None  # For the slope of the activation after the convolution.


@dataclasses.dataclass(frozen=True)
class _Passes:
    prologue: Prologue
    conv: ConvPass

    def _make(self, kind: type, conv: ConvPass, **fields: Any) -> Any:
        norm = self.prologue.norm
        return kind(
            conv=conv,
            prologue_activation=self.prologue.activation,
            normalises=norm is not None,
            per_sample=bool(norm and norm.per_sample),
            options=conv.options,
            **fields,
        )

    def forward(self, operands: Operands) -> Any:
        x, kernel, norm = operands.x, operands.kernel, self.prologue.norm
        assert kernel is not None
        moments, coefficients = None, None
        if norm:
            moments = norm.moments_of(x, self.conv.options, measured=operands.measured)
            coefficients, _ = norm.linearised(x, moments, operands.prologue)
        fprop, rows = self._make(PrologueFprop, self.conv), coefficients and coefficients.rows
        y, *measured = run_pass(fprop, x, kernel, operands.bias, operands.residual, rows)
        kept = _Kept(x, kernel, coefficients, y if self.conv.epilogue.activation else None)
        return ((y, moments, x if self.prologue.hands_on else None), measured[0] if measured else None), kept

    def backward(self, kept: _Kept, cotangents: Any) -> Operands:
        (x, kernel, coefficients, y), (dy, dmoments, dskip), epilogue = kept, cotangents, self.conv.epilogue
        g, rows = through_activation(epilogue.activation, y, dy), coefficients and coefficients.rows
        wgrad = self._make(PrologueWgrad, self.conv.bare("wgrad"), gives_bias=epilogue.bias)
        dkernel, *dbias = run_pass(wgrad, x, g, rows)
        gradients = Operands([], dkernel, residual=g if epilogue.residual else None)
        if dbias:
            gradients = gradients._replace(bias=dbias[0] if epilogue.wide_bias else dbias[0].astype(g.dtype))

        if coefficients is None:
            dgrad = self._make(PrologueDgrad, self.conv.bare("dgrad"), residual=self.prologue.hands_on)
            return gradients._replace(inputs=run_pass(dgrad, g, kernel, x, dskip))
        dgrad = self._make(PrologueDgrad, self.conv.bare("dgrad"))
        dactivated, sums = run_pass(dgrad, g, kernel, x, rows)
        correction, dnorm = coefficients.backward(sums, dmoments)
        apply = BackwardApply(
            activation=self.prologue.activation, per_sample=dgrad.per_sample, options=dgrad.options
        )
        return gradients._replace(inputs=run_pass(apply, dactivated, x, rows, correction), prologue=dnorm)
