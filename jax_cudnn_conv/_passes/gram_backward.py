"""The pass that ends the Gram strategy's way back."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .base import Axes, Pass, Result, spread


@dataclasses.dataclass(frozen=True, kw_only=True)
class GramBackward(Pass):
    """`concatenate([g, x, x]) @ matrix + shift` for each pixel, rounded once.

    x comes twice so that its matrix can be the sum of two, which has twice the digits.
    """

    name = "gram_backward"
    groups: int = 1

    def operands(self) -> dict[str, Axes]:
        return {"g": Axes.IMAGE, "x": Axes.IMAGE, "matrix": Axes.SHARED, "shift": Axes.SHARED}

    def results(self, *operands: Any) -> list[Result]:
        return [Result("dx", operands[1].shape, operands[1].dtype)]

    def side_by_side(self, members: int) -> "GramBackward":
        return dataclasses.replace(self, groups=self.groups * members)

    def twin(self, *operands: Array) -> list[Array]:
        *factors, shift = operands
        g, x, matrix = (
            v.reshape(*v.shape[:-1], self.groups, v.shape[-1] // self.groups).astype(shift.dtype)
            for v in factors
        )
        dx = lax.collapse(jnp.einsum("...gk,kgc->...gc", jnp.concatenate([g, x, x], -1), matrix), -2)
        return [(dx + spread(shift, dx)).astype(operands[1].dtype)]
