"""The four passes of batch norm, and cuDNN's three.

The four share one form, `activation((x - center) * gain + shift + residual)`, with per-channel vectors.
Those are the rows of one operand: center, gain, shift and, for the last pass, the weights of the two sums.
Made once, in the forward pass, it leaves XLA no small kernels to run between the backward passes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .activations import IDENTITY, Activation
from .base import Pass, Result, accumulator_type


def stack_rows(rows: Sequence[Array]) -> Array:
    """`jnp.stack`, which fails under a vmap along an explicitly sharded axis unless every row is mapped."""
    return jnp.concatenate([row[None] for row in rows])


def sum_per_channel(x: Array) -> Array:
    return x.sum(tuple(range(x.ndim - 1)))


def moments(x: Array, mask: Array | None = None) -> Array:
    """Rows of count, mean and biased variance, per channel."""
    x = x.astype(accumulator_type(x.dtype))
    if mask is None:
        count = jnp.full(x.shape[-1], math.prod(x.shape[:-1]), x.dtype)
    else:
        count = jnp.broadcast_to(sum_per_channel(mask.astype(x.dtype)), x.shape[-1:])

    def average(values: Array) -> Array:
        return sum_per_channel(values if mask is None else jnp.where(mask, values, 0)) / jnp.maximum(count, 1)

    # A long float32 sum drifts, so the first mean only serves as a shift for the second.
    rough = lax.stop_gradient(average(x))
    deviation = x - rough if mask is None else jnp.where(mask, x - rough, 0)
    drift = average(deviation)
    var = average(deviation * deviation) - drift * drift
    return stack_rows([count, rough + drift, jnp.where(var < 0, 0, var)])


def _vectors(x: Any, rows: int, kind: Any) -> Result:
    return Result((rows, x.shape[-1]), accumulator_type(x.dtype), kind)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics(Pass):
    """(x, [mask]) -> moments. A mask has x's shape, or one channel."""

    name = "norm_statistics"
    masked: bool = False

    def data_operands(self) -> Sequence[bool]:
        return [True] * (1 + self.masked)

    def results(self, *operands: Any) -> list[Result]:
        return [_vectors(operands[0], 3, "moments")]

    def twin(self, *operands: Array) -> list[Array]:
        return [moments(*operands)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Apply(Pass):
    """(x, vectors, [residual]) -> y."""

    name = "norm_apply"
    activation: Activation = IDENTITY
    residual: bool = False
    inplace: bool = False

    def data_operands(self) -> Sequence[bool]:
        return [True, False] + [True] * self.residual

    def results(self, *operands: Any) -> list[Result]:
        return [Result(operands[0].shape, operands[0].dtype)]

    def twin(self, *operands: Array) -> list[Array]:
        x, (center, gain, shift, *_), *residual = operands
        y = self.activation(sum(residual, (x - center) * gain + shift)).astype(x.dtype)
        # Or XLA rebuilds y from x for the backward pass, and so keeps x after all.
        return [lax.optimization_barrier(y) if self.inplace else y]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Backward(Pass):
    """Works on g, the gradient before the activation, and on d, the deviation of x from `center`.

    In place, x is gone and its operand holds y. Then d is the inverted y less `shift`, which is the
    true deviation times `gain`.
    """

    activation: Activation = IDENTITY
    inplace: bool = False

    def gradient_and_deviation(
        self, dy: Array, x: Array, vectors: Array, *residual: Array
    ) -> tuple[Array, Array]:
        center, gain, shift = vectors[:3]
        dy, x = dy.astype(center.dtype), x.astype(center.dtype)
        if self.inplace:
            # Depending on dy stops XLA from inverting y during the forward pass, and keeping both.
            deviation = self.activation.inverse(x) - shift + 0 * dy
            return self.activation.gradient_from_output(x, dy), deviation
        return self.activation.gradient(sum(residual, (x - center) * gain + shift), dy), x - center


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardReduce(_Backward):
    """(dy, x, vectors, [residual]) -> [sum of g, sum of g d], and if asked g itself."""

    name = "norm_backward_reduce"
    residual: bool = False
    gives_gradient: bool = False

    def data_operands(self) -> Sequence[bool]:
        return [True, True, False] + [True] * self.residual

    def results(self, *operands: Any) -> list[Result]:
        dy = operands[0]
        return [_vectors(dy, 2, "sum")] + [Result(dy.shape, dy.dtype)] * self.gives_gradient

    def twin(self, *operands: Array) -> list[Array]:
        g, deviation = self.gradient_and_deviation(*operands)
        sums = stack_rows([sum_per_channel(g), sum_per_channel(g * deviation)])
        return [sums] + [g.astype(operands[0].dtype)] * self.gives_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardApply(_Backward):
    """(dy, x, vectors, sums, [mask]) -> g * gain + mask * (offset + d * slope), from the sums."""

    name = "norm_backward_apply"
    masked: bool = False
    owns_x: bool = False  # Nothing else reads x, so the result can take its memory.

    def data_operands(self) -> Sequence[bool]:
        return [True, True, False, False] + [True] * self.masked

    def results(self, *operands: Any) -> list[Result]:
        return [Result(operands[0].shape, operands[0].dtype)]

    def twin(self, *operands: Array) -> list[Array]:
        dy, x, vectors, sums, *mask = operands
        g, deviation = self.gradient_and_deviation(dy, x, vectors)
        gain, (offset, slope) = vectors[1], vectors[3:] * sums
        correction = deviation * slope + offset
        return [(g * gain + (jnp.where(mask[0], correction, 0) if mask else correction)).astype(dy.dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudnnForward(Pass):
    """(x, scale, bias, [residual]) -> y, mean, 1 / deviation. cuDNN needs the whole batch at once."""

    name = "norm_forward"
    eps: float
    activation: Activation = IDENTITY
    residual: bool = False

    def data_operands(self) -> Sequence[bool]:
        return [False] * (3 + self.residual)

    def results(self, *operands: Any) -> list[Result]:
        return [Result(like.shape, like.dtype, "whole") for like in operands[:3]]

    def twin(self, *operands: Array) -> list[Array]:
        x, scale, bias, *residual = operands
        _, mean, var = moments(x)
        inverse = lax.rsqrt(var + self.eps)
        y = self.activation(sum(residual, (x - mean) * (inverse * scale) + bias))
        return [y.astype(x.dtype), mean, inverse]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudnnInference(Pass):
    """(x, mean, 1 / deviation, scale, bias) -> y."""

    name = "norm_inference"

    def data_operands(self) -> Sequence[bool]:
        return [True] + [False] * 4

    def results(self, *operands: Any) -> list[Result]:
        return [Result(operands[0].shape, operands[0].dtype)]

    def twin(self, *operands: Array) -> list[Array]:
        x, mean, inverse, scale, bias = operands
        return [((x - mean) * (inverse * scale) + bias).astype(x.dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudnnBackward(Pass):
    """(dy, x, scale, mean, 1 / deviation) -> dx, dscale, dbias."""

    name = "norm_backward"

    def data_operands(self) -> Sequence[bool]:
        return [False] * 5

    def results(self, *operands: Any) -> list[Result]:
        return [Result(like.shape, like.dtype, "whole") for like in operands[1:4]]

    def twin(self, *operands: Array) -> list[Array]:
        dy, x, scale, mean, inverse = operands
        g, normalised = dy.astype(mean.dtype), (x - mean) * inverse
        dscale, dbias = sum_per_channel(g * normalised), sum_per_channel(g)
        dx = (g - (dbias + normalised * dscale) / max(1, math.prod(x.shape[:-1]))) * (scale * inverse)
        return [dx.astype(x.dtype), dscale, dbias]
