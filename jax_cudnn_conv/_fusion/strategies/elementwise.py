"""A chain whose activation has operands of its own, or that has an early one, on elementwise passes.

Forwards, one pass applies the norm and the activation, and keeps only their inputs. Backwards, one pass gives
every gradient, with that of a convolution's bias, and adds that of a skip connection. A norm needs a pass
for its sums before that.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._passes.base import Axes, accumulator_type
from ..._passes.conv import ConvPass
from ..._passes.mask_pixels import MaskPixels
from ..._passes.norm import NORM_ROWS
from ..._passes.scalar import terms
from ..._passes.scalar.program import Program, terms_of
from ..._passes.scalar.terms import Term
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align_images
from ..._tuning import outlook
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward
from ..element_inputs import ElementInputs, axes_of_image, axes_of_rows
from ..norms import Coefficients

_SPARED_BY_MOMENTS = 1  # Images, if a convolution takes the moments.
_INFINITY = terms.constant(math.inf)


def supports(chain: Chain, operands: Operands) -> bool:
    return operands.activation is not None or bool(operands.further or chain.early_activation)


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    if chain.prologue:
        head = Chain(chain.options, conv=chain.conv, prologue=chain.prologue, measures=chain.norm)
        z = run_chain(head, operands._replace(norm=None, activation=None, further=()))
        outcome = run_chain(chain.without("prologue", "conv"), operands.after_conv(z.y, z.measured))
        return outcome._replace(prologue_moments=z.prologue_moments, x=z.x)
    program = chain.activation.as_program(accumulator_type(operands.x.dtype))
    passes = _Passes(chain, _convolution(chain, operands), program)
    run_passes = with_backward(passes.forward, passes.backward, lambda arrays: passes.forward(arrays)[0])
    (y, moments, again), statistics = run_passes(_aligned(operands))
    return Outcome([y], moments, statistics, x=again)


def _convolution(chain: Chain, operands: Operands) -> ConvPass | None:
    if not (conv := chain.conv):
        return None
    if not (chain.norm or chain.early_activation or chain.hands_on) and operands.residual is None:
        return (
            conv  # The next pass adds a bias for nothing, and cuDNN's quickest engine may have no epilogue.
        )
    # Only our own kernels take the moments of an activation's result for less than a pass of their own.
    measures = operands.mask is None and (
        not chain.early_activation
        or (
            conv.op == "fprop"
            and outlook.favours_own_pass(conv, "fprop", operands.x, operands.kernel, _SPARED_BY_MOMENTS)
        )
    )
    measuring = dataclasses.replace(chain, measures=chain.norm if measures else None)
    return measuring.with_epilogue(operands, chain.early_activation)


def _aligned(operands: Operands) -> Operands:
    axes = {"residual": Axes.IMAGE, "mask": Axes.MASK, "kernel": Axes.SHARED, "bias": Axes.SHARED}
    if operands.activation is not None:
        axes["activation"] = axes_of_rows(operands.activation)
    x, *others = align_images(
        [Axes.IMAGE, *axes.values(), *map(axes_of_image, operands.further)],
        [operands.x, *(getattr(operands, name) for name in axes), *operands.further],
        operands.norm,
    )
    return operands._replace(inputs=[x], further=tuple(others[len(axes) :]), **dict(zip(axes, others)))


class _Kept(NamedTuple):
    z: Array  # The convolution's result, or else the input. Masked pixels may have been overwritten.
    coefficients: Coefficients | None
    operands: Operands
    bias: Array | None  # As one row, if z lacks it.


class _Terms(NamedTuple):
    """What stands for the kept arrays in a pass."""

    stored: Term
    z: Term  # With the bias.
    of_norm: Sequence[Term]  # Center, gain and shift.
    vectors: Sequence[Term]  # The activation's operands for each channel. The norm's come first.
    further: Sequence[Term]

    @classmethod
    def of(cls, kept: _Kept, inputs: ElementInputs) -> "_Terms":
        stored = inputs.image(kept.z)
        z = sum(inputs.rows(kept.bias), stored)
        rows = inputs.rows(kept.coefficients.rows) if kept.coefficients else []
        vectors = [*rows[NORM_ROWS:], *inputs.rows(kept.operands.activation)]
        return cls(stored, z, rows[:NORM_ROWS], vectors, list(map(inputs.image, kept.operands.further)))

    @property
    def deviation(self) -> Term:
        return self.z - self.of_norm[0]

    @property
    def arguments(self) -> list[Term]:
        """Of the activation."""
        x = self.deviation * self.of_norm[1] + self.of_norm[2] if self.of_norm else self.z
        return [x, *self.vectors, *self.further]


def _in_shape_of(sums: Array, array: Array) -> Array:
    """A pass keeps all its sums apart for each sample if it does so for any."""
    return sums.sum(-2) if sums.ndim > array.ndim else sums


@dataclasses.dataclass(frozen=True)
class _Passes:
    chain: Chain
    conv: ConvPass | None
    program: Program

    def forward(self, operands: Operands) -> Any:
        chain, z, measured, bias = self.chain, operands.x, operands.measured, None
        if self.conv:
            of_epilogue = (getattr(operands, name) for name in self.conv.epilogue.operands())
            z, *found = run_pass(self.conv, z, operands.kernel, *of_epilogue)
            measured = found[0] if found else None
            if operands.bias is not None and not self.conv.epilogue.bias:
                bias = operands.bias.astype(accumulator_type(z.dtype))[None]
        moments = coefficients = statistics = None
        if chain.norm:
            moments = chain.norm.moments_of(z, chain.options, operands.mask, measured)
            coefficients, statistics = chain.norm.linearised(z, moments, operands.norm)
        kept = _Kept(z, coefficients, operands._replace(residual=None, norm=None, measured=None), bias)
        if chain.masks_by:
            mask = MaskPixels(multiplies=chain.masks_by == "product", options=chain.options)
            (y,) = run_pass(mask, z, *operands.further)
            kept = kept._replace(z=y)
        else:
            inputs = ElementInputs(chain.options)
            value = terms.substitute(self.program.term, _Terms.of(kept, inputs).arguments)
            (y,), _ = inputs.run([value], walks_backwards=not chain.norm or measured is not None)
        again = (operands.x if chain.norm else z) if chain.hands_on else None
        return ((y, moments, again), statistics), kept

    def backward(self, kept: _Kept, cotangents: Any) -> Operands:
        (dy, dmoments, dskip), chain, operands = cotangents, self.chain, kept.operands
        inputs = ElementInputs(chain.options)
        of_dy, known = inputs.image(dy), _Terms.of(kept, inputs)
        dz, *others = (terms.substitute(term, [*known.arguments, of_dy]) for term in self.program.gradients)
        summed, of_further = others[: len(known.vectors)], others[len(known.vectors) :]
        gradients = Operands([])
        if kept.coefficients:
            dz, gradients = self._through_norm(kept, inputs, known, dz, summed, dmoments)
            summed = []
        adds_in_dgrad = chain.hands_on and bool(chain.norm and self.conv)
        if chain.hands_on and not adds_in_dgrad:
            dz += inputs.image(dskip)
        if chain.early_activation:
            slope = chain.early_activation.gradient_from_output
            (dz,) = terms_of(slope, [known.z, dz], accumulator_type(dy.dtype))

        whole = {i: term for i, term in enumerate(of_further) if _is_like(operands.further[i], dy)}
        (g, *of_whole), sums = inputs.run(
            [dz, *whole.values()],
            summed if operands.bias is None else [*summed, dz],
            owned=self._spent(known.stored, of_dy),
            walks_backwards=not chain.norm,
        )
        written = dict(zip(whole, of_whole))
        further = tuple(
            written[i] if i in written else _gradient_for_each_pixel(array, of_further[i], inputs)
            for i, array in enumerate(operands.further)
        )
        gradients = gradients._replace(inputs=[g], further=further)
        if summed:
            gradients = gradients._replace(activation=sums[: len(summed)])
        if operands.bias is not None:
            dbias = _in_shape_of(sums[-1], operands.bias).astype(operands.bias.dtype)
            gradients = gradients._replace(bias=dbias)
        return self._through_conv(operands, gradients, dskip if adds_in_dgrad else None)

    def _spent(self, z: Term, dy: Term) -> Term | None:
        """An input that nothing reads after the last pass."""
        if self.chain.masks_by or (self.chain.hands_on and not self.chain.norm):
            return dy
        return z if self.conv else None

    def _through_norm(
        self, kept: _Kept, inputs: ElementInputs, known: _Terms, g: Term, summed: list[Term], dmoments: Array
    ) -> tuple[Term, Operands]:
        """The gradient of z from that of the norm's result, and those of the values for each channel."""
        coefficients, rows, mask = kept.coefficients, kept.operands.activation, kept.operands.mask
        assert coefficients
        _, sums = inputs.run([], [g, g * known.deviation, *summed])
        count = len(coefficients.rows) - 1  # The center's gradient follows from the shift's.
        correction, dnorm = coefficients.backward(_in_shape_of(sums[:count], coefficients.rows), dmoments)
        offset, slope = inputs.rows(correction)
        # As in `times_slope`, a deviation that is not finite adds nothing where there is no slope.
        counts = Term("or", (terms.is_true(slope), Term("lt", (Term("abs", (known.deviation,)), _INFINITY))))
        added = terms.where(counts, known.deviation) * slope + offset
        if mask is not None:
            added = terms.where(terms.is_true(inputs.image(mask)), added)
        drows = None if rows is None else _in_shape_of(sums[count:], rows)
        return g * known.of_norm[1] + added, Operands([], norm=dnorm, activation=drows)

    def _through_conv(self, operands: Operands, gradients: Operands, dskip: Array | None) -> Operands:
        conv, kernel, g = self.conv, operands.kernel, gradients.x
        if not conv:
            return gradients
        assert kernel is not None
        dx, dkernel = conv.operand_gradients(run_pass, operands.x, kernel, g, dskip)
        return gradients._replace(inputs=[dx], kernel=dkernel, residual=g if conv.epilogue.residual else None)


def _is_like(array: Array, image: Array) -> bool:
    return (array.shape, array.dtype) == (image.shape, image.dtype)


def _gradient_for_each_pixel(operand: Array, term: Term, inputs: ElementInputs) -> Any:
    """Noise and masks seldom need one, so it is left to XLA, which drops it then. Booleans have none."""
    if operand.dtype == jnp.bool_:
        return None
    return inputs.by_xla(term).sum(-1, keepdims=True).astype(operand.dtype)
