"""Nearest upsampling, as a sum pool's adjoint or moved behind the convolution that follows.

Upsampling inserts zeros and then sums boxes, and the sum commutes with a convolution. That leaves a
transposed convolution of the small image, with a quarter of the arithmetic for 2x in 2D. Taps may cancel
within a box, so the image before the sum keeps the accumulator's digits, both ways. Adding up the taps
beforehand would round them, and with a second term for that it is slower. The kernel's gradient multiplies by
no taps, so it can go through their sums and needs no second term.
"""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._passes.activations import IDENTITY
from ..._passes.base import Axes, is_half
from ..._passes.box_sum import BoxSum
from ..._passes.conv import ConvPass, Epilogue
from ..._passes.geometry import Axis, Geometry
from ..._passes.joined.measured_box_sum import MeasuredBoxSum
from ..._passes.norm import Statistics
from ..._passes.pool import SumPool
from ..._primitive.primitive import run_pass
from ..._primitive.sharding import align
from ..._tuning import outlook
from ..activation_backward import through_activation_and_bias
from ..chain import Chain, Operands, Outcome, RunChain
from ..differentiation import with_backward
from ..norms import Norm

_MOST_COPIES = 16  # Of a pixel. A box of more takes longer to sum than the convolution saves.
_MOST_GROWTH = 1.5  # Of a kernel whose taps are summed. A larger one's wgrad is no quicker than two terms.


def supports(chain: Chain, operands: Operands) -> bool:
    return chain.upsampling is not None


def _commutes(chain: Chain, operands: Operands) -> bool:
    """In float16 a sum of gradients could overflow where its terms do not."""
    conv, factors = chain.conv, chain.upsampling
    if not (conv and factors):
        return False
    is_plain = all(
        axis.stride == 1 and min(axis.before, axis.after) >= 0 and max(axis.before, axis.after) < axis.extent
        for axis in conv.geometry.axes
    )
    is_dense = conv.op == "fprop" and conv.geometry.groups == 1
    return is_dense and is_plain and math.prod(factors) <= _MOST_COPIES and operands.x.dtype != jnp.float16


def can_measure(chain: Chain, operands: Operands) -> bool:
    """Whether the sum of boxes can take the moments that a norm would otherwise read the image for."""
    if not (chain.conv and _commutes(chain, operands)) or operands.is_symbolic or operands.mask is not None:
        return False
    ends_with_the_sum = chain.norm is not None or (
        operands.residual is None and not (chain.activation or chain.pool)
    )
    return ends_with_the_sum and outlook.outgrows_cache(
        chain.options, *chain.conv.results(operands.x, operands.kernel)
    )


@dataclasses.dataclass(frozen=True)
class _Passes:
    conv: ConvPass  # The transposed one.
    box: BoxSum
    summed: ConvPass | None  # The wgrad of the summed taps, where that pays.
    measures: Norm | None

    @classmethod
    def of(cls, chain: Chain, operands: Operands) -> "_Passes":
        conv, factors, norm = chain.conv, chain.upsampling, chain.norm or chain.measures
        assert conv and factors
        of_conv, of_box, of_sums, dtype = [], [], [], operands.x.dtype
        for axis, factor in zip(conv.geometry.axes, factors):
            # Where one is negative, so many pixels at that end are zeros, and become the box's padding.
            cropped = [axis.extent - factor - padding for padding in (axis.before, axis.after)]
            crop, zeros = [max(0, n) for n in cropped], [max(0, -n) for n in cropped]
            size = axis.output + factor - 1 - sum(zeros)
            of_conv.append(Axis(size, axis.kernel, factor, crop[0], crop[1], axis.dilation))
            of_box.append(Axis(size, factor, 1, *zeros))
            padding = (axis.extent - 1 - axis.before, axis.extent - 1 - axis.after)
            of_sums.append(Axis(axis.output, axis.extent + factor - 1, factor, *padding))
        summed = dataclasses.replace(conv, op="wgrad", geometry=Geometry.of(of_sums), wide=True)
        return cls(
            dataclasses.replace(conv, op="dgrad", geometry=Geometry.of(of_conv), wide=is_half(dtype)),
            BoxSum(
                geometry=Geometry.of(of_box),
                dtype=dtype,
                biased=operands.bias is not None,
                options=conv.options,
            ),
            summed if is_half(dtype) and summed.geometry.taps <= _MOST_GROWTH * conv.geometry.taps else None,
            norm if norm and norm.uses_moments and can_measure(chain, operands) else None,
        )

    def value(self, operands: Any) -> tuple[Array, Array | None]:
        x, kernel, bias = operands
        (unsummed,), options = run_pass(self.conv, x, kernel), self.conv.options
        if not self.measures:
            return run_pass(self.box, unsummed, bias)[0], None
        statistics = Statistics(per_sample=self.measures.per_sample, options=options)
        z, measured = run_pass(
            MeasuredBoxSum(box=self.box, statistics=statistics, options=options), unsummed, bias
        )
        return z, measured

    def forward(self, operands: Any) -> Any:
        return self.value(operands), operands

    def backward(self, kept: Any, dy: Array) -> list[Array | None]:
        x, kernel, bias = kept
        terms = run_pass(self.box.adjoint(dy.dtype, gives_remainder=self.conv.wide), dy)
        dx = functools.reduce(jnp.add, (self.conv.operand_gradient(run_pass, 0, kernel, v) for v in terms))
        dkernel = self._kernel_gradient(x, dy, terms)
        if bias is None:
            return [dx, dkernel, None]
        _, dbias = through_activation_and_bias(IDENTITY, None, dy, False, self.conv.options)
        return [dx, dkernel, dbias.astype(bias.dtype)]

    def _kernel_gradient(self, x: Array, dy: Array, terms: list[Array]) -> Array:
        if not self.summed:
            return functools.reduce(jnp.add, (self.conv.operand_gradient(run_pass, 1, x, v) for v in terms))
        (total,) = run_pass(self.summed, dy, x)
        for i, axis in enumerate(self.conv.geometry.axes):
            copies = (
                lax.slice_in_dim(total, n, n + axis.extent, axis.dilation, i) for n in range(axis.stride)
            )
            total = functools.reduce(jnp.add, copies)
        return total.astype(x.dtype)


def run(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    x, factors, rest = operands.x, chain.upsampling, chain.without("upsampling")
    assert factors is not None
    if operands.kernel is not None and _commutes(chain, operands):
        passes = _Passes.of(chain, operands)
        kernel = jnp.flip(operands.kernel, range(len(factors))).swapaxes(-1, -2)
        convolve = with_backward(passes.forward, passes.backward, passes.value)
        z, measured = convolve(align([Axes.IMAGE, Axes.SHARED, Axes.SHARED], [x, kernel, operands.bias]))
        return _after_convolution(
            rest.without("conv"), operands.after_conv(z, measured)._replace(bias=None), run_chain
        )
    geometry = Geometry.of(
        [Axis(size * factor, factor, factor) for size, factor in zip(x.shape[1:], factors)]
    )
    upsampled = run_pass(SumPool(geometry=geometry, transposed=True, options=chain.options), x)
    return run_chain(rest, operands._replace(inputs=upsampled)) if chain.conv else Outcome(upsampled)


def _after_convolution(chain: Chain, operands: Operands, run_chain: RunChain) -> Outcome:
    if chain.norm or chain.pool:
        return run_chain(chain, operands)
    z, residual = operands.x, operands.residual
    epilogue = Epilogue.of(z.dtype, None, residual, chain.activation)
    y = epilogue.pointwise(z, [] if residual is None else [residual], z.dtype)
    if chain.measures is None or operands.measured is not None:
        return Outcome([y], measured=operands.measured)
    return Outcome([y], measured=lax.stop_gradient(chain.measures.moments_of(y, chain.options)))
