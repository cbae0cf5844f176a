"""The pass that ends the Gram strategy's way back."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .base import Axes, Pass, Result, spread
from .geometry import pixels_per_tile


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

    def for_kernels(self, *operands: Array) -> list[Array]:
        """Narrow pixels go side by side, with block-diagonal matrices, until they fill a tile."""
        g, x, matrix, shift = operands
        *outer, width, channels = x.shape
        count = pixels_per_tile(width, channels)
        if count == 1 or self.groups > 1:
            return list(operands)
        parts = jnp.split(matrix, [g.shape[-1], g.shape[-1] + channels])
        return [
            *(image.reshape(*outer, width // count, -1) for image in (g, x)),
            jnp.concatenate([_block_diagonal(part, count) for part in parts]),
            jnp.tile(shift, count),
        ]

    def twin(self, *operands: Array) -> list[Array]:
        *factors, shift = operands
        g, x, matrix = (
            v.reshape(*v.shape[:-1], self.groups, v.shape[-1] // self.groups).astype(shift.dtype)
            for v in factors
        )
        dx = lax.collapse(jnp.einsum("...gk,kgc->...gc", jnp.concatenate([g, x, x], -1), matrix), -2)
        return [(dx + spread(shift, dx)).astype(operands[1].dtype)]


def _block_diagonal(matrix: Array, count: int) -> Array:
    blocks = jnp.where(np.eye(count, dtype=bool)[:, None, :, None], matrix[None, :, None, :], 0)
    return blocks.reshape(count * len(matrix), -1)
