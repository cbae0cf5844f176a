"""Any norm from our own passes, with its residual and activation and a gate or a max pool after it.

Forwards there is a reduction and a pass that applies the coefficients, and backwards the same again. The
last pass takes in the gradients of a depthwise convolution before the norm, and goes on through its prologue.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax import Array

from ..._passes.activations import IDENTITY, Activation
from ..._passes.base import Axes
from ..._passes.conv import Epilogue
from ..._passes.gate import GateBackwardReduce, Squeeze
from ..._passes.joined.depthwise_backward import DepthwiseBackward
from ..._passes.norm import NORM_ROWS, Apply, BackwardApply, BackwardReduce, stack_rows
from ..._passes.pool import MaxPool
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from ..._tuning import outlook
from .. import costs, layer_before
from ..chain import Chain, Operands, Outcome, Prologue, RunChain
from ..differentiation import with_backward
from ..norms import Coefficients, Norm


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.options.implementation != "cudnn"


def cost(chain: Chain, operands: Operands) -> costs.Cost:
    one_pass = costs.seconds(chain.options, costs.normalised_bytes(chain, operands))
    return costs.Cost(training=8 * one_pass, inference=3 * one_pass)


def run(chain: Chain, operands: Operands, run_chain: RunChain, in_epilogue: bool = True) -> Outcome:
    """Unless the moments may be taken `in_epilogue`, the convolution is a pass of its own."""
    assert chain.norm
    in_epilogue = in_epilogue and chain.norm.uses_moments and operands.mask is None
    passes = _Passes(
        chain, chain.norm, operands.residual is not None, in_epilogue, in_epilogue and joins(chain, operands)
    )
    (y, moments, prologue_moments, x), statistics = with_backward(passes.forward, passes.backward)(
        layer_before.aligned(operands)
    )
    return Outcome([y], moments, statistics, prologue_moments=prologue_moments, x=x)


def joins(chain: Chain, operands: Operands) -> bool:
    """Whether one kernel goes back through the norm, a depthwise convolution before it and any prologue."""
    conv, norm = chain.conv, chain.norm
    if not (conv and norm and conv.op == "fprop") or norm.inplace or norm.per_sample or operands.is_symbolic:
        return False
    return layer_before.has_kernel(_joined(chain, chain.activation), conv, operands)


def _joined(chain: Chain, activation: Activation) -> DepthwiseBackward:
    assert chain.conv
    prologue = chain.prologue or Prologue(None, IDENTITY)
    return DepthwiseBackward(
        conv=chain.conv,
        activation=activation,
        gated=bool(chain.gate),
        prologue_activation=prologue.activation,
        normalises=prologue.normalises,
        is_rectified=prologue.is_applied,
        options=chain.conv.options,
    )


def can_hand_on(chain: Chain, operands: Operands) -> bool:
    """Whether the last pass back can add a further gradient of the chain's input for less than XLA can."""
    if not (chain.norm and chain.norm.uses_moments) or len(operands.inputs) > 1:
        return False
    if not chain.conv:
        return not chain.gate
    is_plain = chain.conv.op == "fprop" and not (chain.prologue or chain.upsampling)
    return is_plain and outlook.favours_adding_in_dgrad(chain.conv, operands.x, operands.kernel)


class _Kept(NamedTuple):
    source: Array  # z, or y in place.
    coefficients: Coefficients
    mask: Array | None
    residual: Array | None = None  # Only if it changes an activation's slope.
    gate: Any = None  # Its factors, and their pullback.
    winners: Array | None = None
    loaded: layer_before.Loaded | None = None  # By the convolution.
    kernel: Array | None = None


@dataclasses.dataclass(frozen=True)
class _Passes:
    chain: Chain
    norm: Norm
    has_residual: bool
    moments_from_conv: bool
    joins_conv: bool

    def _make(self, kind: type, **fields: Any) -> Any:
        shared = {"per_sample": self.norm.per_sample, "options": self.chain.options}
        return kind(**shared, **fields)

    def forward(self, operands: Operands) -> Any:
        chain, norm, moments = self.chain, self.norm, None
        z, mask, residual, loaded = operands.x, operands.mask, operands.residual, None
        if chain.conv:
            epilogue = (
                Epilogue(moments=True, per_sample=norm.per_sample) if self.moments_from_conv else Epilogue()
            )
            conv = dataclasses.replace(chain.conv, epilogue=epilogue)
            (z, *found), loaded = layer_before.forward(chain.prologue, conv, operands)
            moments = found[0] if found else None
        if norm.uses_moments and moments is None:
            moments = norm.moments_of(z, chain.options, mask, operands.measured)
        others = moments, loaded.moments if loaded else None, operands.x if chain.hands_on else None
        coefficients, statistics = norm.linearised(z, moments, operands.norm)
        kept = _Kept(
            z,
            coefficients,
            mask,
            residual if chain.activation else None,
            loaded=loaded,
            kernel=operands.kernel,
        )

        if chain.pool:
            pool = self._make(
                type(chain.pool), geometry=chain.pool.geometry, normalises=True, activation=chain.activation
            )
            y, winners = run_pass(pool, z, coefficients.rows)
            return ((y, *others), statistics), kept._replace(winners=winners)
        if chain.gate:
            kept = kept._replace(gate=self._gate(z, coefficients.rows, operands.gate))
        apply = self._make(
            Apply,
            activation=chain.activation,
            residual=self.has_residual,
            gated=bool(chain.gate),
            inplace=norm.inplace,
            walks_backwards=not chain.gate
            and (self.moments_from_conv if chain.conv else operands.measured is not None),
        )
        (y,) = run_pass(apply, z, coefficients.rows, residual, kept.gate[0] if chain.gate else None)
        return ((y, *others), statistics), kept._replace(source=y) if norm.inplace else kept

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
        (dy, dmoments, dprologue_moments, dskip), chain, inplace = cotangents, self.chain, self.norm.inplace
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
                dy, activation, rows = g[0], IDENTITY, rows[:NORM_ROWS]

        # In place, the passes see the deviation times the gain.
        ungained = functools.partial(_with_second_row_over, rows[1]) if inplace else lambda pair: pair
        correction, dnorm = kept.coefficients.backward(ungained(sums), dmoments)
        shared = dy, kept.source, rows, ungained(correction), kept.mask, gate

        gradients = Operands([], norm=dnorm, residual=dy if self.has_residual else None, gate=dgate)
        if self.joins_conv:
            return gradients._replace(**self._through_depthwise(kept, activation, shared, dprologue_moments))
        apply = self._make(
            BackwardApply,
            activation=activation,
            masked=kept.mask is not None,
            gated=bool(chain.gate),
            inplace=inplace,
            adds_skip=chain.hands_on and not chain.conv,
            owns_x=chain.conv is not None,
        )
        if not (chain.conv and kept.loaded and kept.kernel is not None):
            return gradients._replace(inputs=run_pass(apply, *shared, dskip))
        (dz,) = run_pass(apply, *shared)
        dx, dkernel = chain.conv.operand_gradients(run_pass, kept.loaded.x, kept.kernel, dz, dskip)
        return gradients._replace(inputs=[dx], kernel=dkernel)

    def _through_depthwise(
        self, kept: _Kept, activation: Activation, of_norm: Any, dprologue_moments: Array
    ) -> dict[str, Any]:
        conv, loaded, prologue = self.chain.conv, kept.loaded, self.chain.prologue or Prologue(None, IDENTITY)
        assert conv and loaded and kept.kernel is not None
        joined = _joined(self.chain, activation)
        dx, dkernel, *sums = run_pass(joined, *of_norm, loaded.x, kept.kernel, loaded.rows)
        return layer_before.backward(prologue, conv, loaded, [dx, *sums], dprologue_moments) | {
            "kernel": dkernel.astype(kept.kernel.dtype)
        }


def _with_second_row_over(divisor: Array, pair: Array) -> Array:
    return stack_rows([pair[0], pair[1] / divisor])
