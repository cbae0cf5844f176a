"""Any norm from our own passes, with its residual and activation and a gate or a max pool after it.

Forwards there is a reduction and a pass that applies the coefficients, and backwards the same again. The
last pass takes in the gradients of a depthwise convolution before the norm.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes
from ..._passes.conv import Epilogue
from ..._passes.depthwise_backward import DepthwiseBackward
from ..._passes.gate import GateBackwardReduce, Squeeze
from ..._passes.norm import Apply, BackwardApply, BackwardReduce, Statistics, stack_rows
from ..._passes.pool import MaxPool
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align, align_images
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward
from ..norms import Coefficients, Norm

# Kernel sizes with their strides. Others are bound by arithmetic or by registers, and gain nothing.
_JOINED_WINDOWS = {(3, 1), (3, 2), (5, 2)}


def takes(chain: Chain, operands: Operands) -> bool:
    return True


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    assert chain.norm
    if chain.conv is None:
        return _normalise(chain, operands, None, owns_z=False)
    with_moments = chain.norm.uses_moments and not chain.norm.per_sample and operands.mask is None
    if with_moments and _joins(chain, operands):
        return _normalise(chain, operands, None, owns_z=True)
    return after_conv(chain, operands, with_moments)


def after_conv(chain: Chain, operands: Operands, with_moments: bool) -> Outcome:
    """Runs the convolution on its own, so that JAX differentiates it."""
    z, moments = _convolve(chain, operands, with_moments)
    return _normalise(chain.without("conv"), operands.after_conv(z), lax.stop_gradient(moments), owns_z=True)


def _convolve(chain: Chain, operands: Operands, with_moments: bool) -> tuple[Array, Array | None]:
    assert chain.conv
    pass_ = dataclasses.replace(chain.conv, epilogue=Epilogue(moments=with_moments))
    z, *moments = run_pass(pass_, operands.x, operands.kernel)
    return z, moments[0] if moments else None


def _joins(chain: Chain, operands: Operands) -> bool:
    assert chain.conv and chain.norm and operands.kernel is not None
    geometry, channels = chain.conv.geometry, operands.x.shape[-1]
    return (
        chain.conv.op == "fprop"
        and geometry.groups == channels == operands.kernel.shape[-1]
        and channels % 2 == 0
        and geometry.square_window in _JOINED_WINDOWS
        and operands.x.dtype.itemsize <= 4
        and not chain.norm.inplace
        and chain.options.implementation in (None, "cuda")
    )


def _normalise(chain: Chain, operands: Operands, moments: Array | None, owns_z: bool) -> Outcome:
    assert chain.norm
    x, kernel, mask, residual, moments = align_images(
        [Axes.IMAGE, Axes.SHARED, Axes.MASK, Axes.IMAGE, Axes.SHARED],
        [operands.x, operands.kernel, operands.mask, operands.residual, moments],
        (operands.norm, operands.gate),
    )
    operands = operands._replace(inputs=[x], kernel=kernel, mask=mask, residual=residual)
    passes = _Passes(chain, chain.norm, residual is not None, owns_z)
    (y, moments), statistics = with_backward(passes.forward, passes.backward)((operands, moments))
    return Outcome([y], moments, statistics)


class _Kept(NamedTuple):
    source: Array  # z, or y in place.
    coefficients: Coefficients
    mask: Array | None
    residual: Array | None = None  # Only if it changes an activation's slope.
    gate: Any = None  # Its factors, and their pullback.
    winners: Array | None = None
    conv_operands: Any = None


@dataclasses.dataclass(frozen=True)
class _Passes:
    chain: Chain  # It has a convolution only if the backward pass is joined with that.
    norm: Norm
    has_residual: bool
    owns_z: bool  # z is a convolution's result, which the caller never sees.

    def _make(self, kind: type, **fields: Any) -> Any:
        shared = {"per_sample": self.norm.per_sample, "options": self.chain.options}
        return kind(**shared, **fields)

    def forward(self, arguments: tuple[Operands, Array | None]) -> Any:
        (operands, moments), chain, norm = arguments, self.chain, self.norm
        z, mask, residual = operands.x, operands.mask, operands.residual
        if chain.conv:
            z, moments = _convolve(chain, operands, with_moments=True)
        elif norm.uses_moments and moments is None:
            (moments,) = run_pass(self._make(Statistics, masked=mask is not None), z, mask)
        coefficients, statistics = norm.linearised(z, moments, operands.norm)
        kept = _Kept(z, coefficients, mask, residual if chain.activation else None)
        if chain.conv:
            kept = kept._replace(conv_operands=(operands.x, operands.kernel))

        if chain.pool:
            pool = self._make(
                MaxPool, geometry=chain.pool.geometry, normalises=True, activation=chain.activation
            )
            y, winners = run_pass(pool, z, coefficients.rows)
            return ((y, moments), statistics), kept._replace(winners=winners)
        if chain.gate:
            kept = kept._replace(gate=self._gate(z, coefficients.rows, operands.gate))
        apply = self._make(
            Apply,
            activation=chain.activation,
            residual=self.has_residual,
            gated=bool(chain.gate),
            inplace=norm.inplace,
        )
        (y,) = run_pass(apply, z, coefficients.rows, residual, kept.gate[0] if chain.gate else None)
        return ((y, moments), statistics), kept._replace(source=y) if norm.inplace else kept

    def _gate(self, z: Array, rows: Array, parameters: Any) -> Any:
        def factors(sums: Array, parameters: Any) -> Array:
            assert self.chain.gate
            return align([Axes.IMAGE, Axes.PER_SAMPLE], [z, self.chain.gate(sums[0], parameters)[None]])[1]

        (sums,) = run_pass(self._make(Squeeze, activation=self.chain.activation), z, rows)
        return jax.vjp(factors, sums, parameters)

    def _through_gate(self, kept: _Kept, dy: Array) -> tuple[Array, Array, Any]:
        """The norm's two sums, the gate's two rows for the last pass, and its parameters' gradients."""
        reduce = self._make(GateBackwardReduce, activation=self.chain.activation)
        (of_gate,) = run_pass(reduce, dy, kept.source, kept.coefficients.rows)
        factors, pullback = kept.gate
        dsqueezed, dparameters = pullback(of_gate[:1])
        sums = factors * of_gate[1:3] + dsqueezed * of_gate[3:]
        return (
            sums if self.norm.per_sample else sums.sum(1),
            stack_rows([factors[0], dsqueezed[0]]),
            dparameters,
        )

    def backward(self, kept: _Kept, cotangents: Any) -> Any:
        (dy, dmoments), chain, inplace = cotangents, self.chain, self.norm.inplace
        rows, activation, gate, dgate = kept.coefficients.rows, chain.activation, None, None
        if isinstance(chain.pool, MaxPool):
            (dy,) = run_pass(chain.pool.backward(), dy, kept.winners)
        if chain.gate:
            sums, gate, dgate = self._through_gate(kept, dy)
        else:
            added = kept.residual is not None
            reduce = self._make(
                BackwardReduce, activation=activation, residual=added, gives_gradient=added, inplace=inplace
            )
            sums, *g = run_pass(reduce, dy, kept.source, rows, kept.residual)
            if added:
                dy, activation = g[0], IDENTITY

        # In place, the passes see the deviation times the gain.
        ungained = functools.partial(_with_second_row_over, rows[1]) if inplace else lambda pair: pair
        correction, dnorm = kept.coefficients.backward(ungained(sums), dmoments)
        shared = dy, kept.source, rows, ungained(correction), kept.mask, gate

        if chain.conv:
            joined = DepthwiseBackward(
                conv=chain.conv, activation=activation, gated=bool(chain.gate), options=chain.options
            )
            dx, dkernel = run_pass(joined, *shared, *kept.conv_operands)
        else:
            apply = self._make(
                BackwardApply,
                activation=activation,
                masked=kept.mask is not None,
                gated=bool(chain.gate),
                inplace=inplace,
                owns_x=self.owns_z,
            )
            dx, dkernel = run_pass(apply, *shared)[0], None
        return Operands(
            [dx], dkernel, norm=dnorm, residual=dy if self.has_residual else None, gate=dgate
        ), None


def _with_second_row_over(divisor: Array, pair: Array) -> Array:
    return stack_rows([pair[0], pair[1] / divisor])
