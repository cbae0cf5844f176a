"""The two reductions of a squeeze-and-excite gate after a norm. Neither needs the activated image stored.

Here a is `activation((x - center) * gain + shift)`, a' its slope, and d the deviation of x from the center.
`per_sample` describes the vectors. The sums are always over one sample's pixels.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from .activations import IDENTITY, Activation
from .base import Axes, Result, accumulator_type
from .norm import NormPass, affine, stack_rows, sum_per_channel


def _sums(rows: int, x: Any) -> list[Result]:
    shape = (rows, x.shape[0], x.shape[-1])
    return [Result("sums", shape, accumulator_type(x.dtype), Axes.PER_SAMPLE, "sum")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squeeze(NormPass):
    """The sum of a."""

    name = "gate_squeeze"
    activation: Activation = IDENTITY

    def operands(self) -> dict[str, Axes]:
        return {"x": Axes.IMAGE, "vectors": self.vector_axes}

    def results(self, *operands: Any) -> list[Result]:
        return _sums(1, operands[0])

    def twin(self, *operands: Array) -> list[Array]:
        before, _ = affine(*operands)
        return [sum_per_channel(self.activation(before), per_sample=True)[None]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackwardReduce(NormPass):
    """The sums of dy * a, dy * a', dy * a' * d, a' and a' * d.

    The first is the gate's gradient. The norm's two sums are linear in the others, so one reading of the
    image serves both.
    """

    name = "gate_backward_reduce"
    activation: Activation = IDENTITY

    def operands(self) -> dict[str, Axes]:
        return {"dy": Axes.IMAGE, "x": Axes.IMAGE, "vectors": self.vector_axes}

    def results(self, *operands: Any) -> list[Result]:
        return _sums(5, operands[0])

    def twin(self, *operands: Array) -> list[Array]:
        dy, x, vectors = operands
        before, deviation = affine(x, vectors)
        dy, slope = dy.astype(before.dtype), self.activation.gradient(before, jnp.ones_like(before))
        terms = dy * self.activation(before), dy * slope, dy * slope * deviation, slope, slope * deviation
        return [stack_rows([sum_per_channel(term, per_sample=True) for term in terms])]
