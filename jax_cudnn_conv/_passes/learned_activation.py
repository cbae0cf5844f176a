"""An activation with operands, such as Snake or PReLU, where no norm precedes it.

The operands are the rows of `vectors`, with a value for each channel, or for each sample and channel.
"""

import dataclasses
from typing import Any

from jax import Array

from .activations import Activation
from .base import Axes, Result, present, spread
from .norm import NormPass, rows_of, stack_rows, sum_per_channel


def _operands_of(x: Array, vectors: Array) -> list[Array]:
    return [spread(row, x) for row in rows_of(vectors)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activate(NormPass):
    name = "activate"
    activation: Activation

    def operands(self) -> dict[str, Axes]:
        return {"x": Axes.IMAGE, "vectors": self.vector_axes}

    def results(self, *operands: Any) -> list[Result]:
        return [Result("y", operands[0].shape, operands[0].dtype)]

    def twin(self, *operands: Array) -> list[Array]:
        x, vectors = operands
        return [self.activation(x.astype(vectors.dtype), *_operands_of(x, vectors)).astype(x.dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivateBackward(NormPass):
    """dx, and the sums of dx and of each operand's gradient.

    `skip` is a further gradient of x, which is added. The sum of dx is the gradient of a bias before x.
    """

    name = "activate_backward"
    activation: Activation
    adds_skip: bool = False

    def operands(self) -> dict[str, Axes]:
        skip = Axes.IMAGE if self.adds_skip else None
        return present(dy=Axes.IMAGE, x=Axes.IMAGE, vectors=self.vector_axes, skip=skip)

    def results(self, *operands: Any) -> list[Result]:
        dy = operands[0]
        sums = self._reduced("sums", 1 + self.activation.operand_count, dy, "sum")
        return [Result("dx", dy.shape, dy.dtype), sums]

    @property
    def overwrites(self) -> str:
        return "dy"

    def twin(self, *operands: Array) -> list[Array]:
        dy, x, vectors, *skip = operands
        wide = vectors.dtype
        dx, *of_operands = self.activation.gradients(
            x.astype(wide), dy.astype(wide), *_operands_of(x, vectors)
        )
        if skip:
            dx += skip[0].astype(wide)
        sums = stack_rows([sum_per_channel(terms, self.per_sample) for terms in (dx, *of_operands)])
        return [dx.astype(dy.dtype), sums]
