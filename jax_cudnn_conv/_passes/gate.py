"""The two reductions of a squeeze-and-excite gate after a norm. Neither needs the activated image stored.

Here a is `activation((x - center) * gain + shift)`, a' its slope, and d the deviation of x from the center.
`per_sample` describes the vectors. The sums are always over one sample's pixels.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from .activations import IDENTITY, Activation
from .base import Axes, Result, RunPass, accumulator_type
from .norm import NormPass, affine, stack_rows, sum_per_channel
from .shards import Shard


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SumsOverPixels(NormPass):
    rows: ClassVar[int]
    activation: Activation = IDENTITY

    @abc.abstractmethod
    def terms(self, *operands: Array) -> Sequence[Array]:
        """For each row of the result, the image that it sums."""

    def results(self, *operands: Any) -> list[Result]:
        x = operands[0]
        shape = (self.rows, x.shape[0], x.shape[-1])
        return [Result("sums", shape, accumulator_type(x.dtype), Axes.PER_SAMPLE, "sum")]

    def twin(self, *operands: Array) -> list[Array]:
        return _sums(self.terms(*operands))

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        arrays = [shard.data for shard in operands]
        if (is_real := operands[0].is_real(slice(1, -1))) is None:
            return run(self, *arrays)
        # A pixel of zeros would add to these sums, and the kernels take no mask.
        return _sums([jnp.where(is_real, term, 0) for term in self.terms(*arrays)])


def _sums(terms: Sequence[Array]) -> list[Array]:
    return [stack_rows([sum_per_channel(term, per_sample=True) for term in terms])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Squeeze(_SumsOverPixels):
    """The sum of a."""

    name = "gate_squeeze"
    rows = 1

    def operands(self) -> dict[str, Axes]:
        return {"x": Axes.IMAGE, "vectors": self.vector_axes}

    def terms(self, *operands: Array) -> Sequence[Array]:
        before, _ = affine(*operands)
        return [self.activation(before)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackwardReduce(_SumsOverPixels):
    """The sums of dy * a, dy * a', dy * a' * d, a' and a' * d.

    The first is the gate's gradient. The norm's two sums are linear in the others, so one reading of the
    image serves both.
    """

    name = "gate_backward_reduce"
    rows = 5

    def operands(self) -> dict[str, Axes]:
        return {"dy": Axes.IMAGE, "x": Axes.IMAGE, "vectors": self.vector_axes}

    def terms(self, *operands: Array) -> Sequence[Array]:
        dy, x, vectors = operands
        before, deviation = affine(x, vectors)
        dy, slope = dy.astype(before.dtype), self.activation.gradient(before, jnp.ones_like(before))
        return dy * self.activation(before), dy * slope, dy * slope * deviation, slope, slope * deviation
