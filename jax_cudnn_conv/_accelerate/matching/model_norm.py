"""A norm as the model wrote it. Its own small arithmetic, from moments to coefficients, is kept as it is."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._fusion.norms import Norm
from ..._passes.base import accumulator_type
from ..._passes.geometry import Shape
from ..graphs.formula import Formula
from .affine import Affine, Steps, as_row


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelNorm(Norm):
    name: str
    uses_moments: bool
    per_sample: bool
    mask_multiplies: bool
    shape: Shape  # Of the image.
    dtype: np.dtype
    steps: Steps
    # From the moments and the parameters to each step's coefficient, and then the activation's operands.
    formula: Formula

    @functools.partial(jax.jit, static_argnums=0)  # Many layers have the same.
    def rows(self, moments: Any, parameters: Sequence[Any]) -> tuple[list[Array], Any]:
        wide, (samples, *_, channels) = accumulator_type(self.dtype), self.shape
        shape = (samples if self.per_sample else 1, channels)
        zeros = jnp.zeros(shape, wide) if moments is None else jnp.zeros_like(moments[0]).reshape(shape)
        values, count = self.formula(moments, *parameters), len(self.steps)
        of_activation = (as_row(value, wide) for value in values[count:])
        rows = Affine.along(self.steps, values[:count], wide).rows(zeros, *of_activation)
        return rows if self.per_sample else [row.reshape(channels) for row in rows], None

    def as_bias(self, dtype: np.dtype, *parameters: Any) -> Array:
        """The shift of a norm that only adds."""
        return -self.rows(None, parameters)[0][0].astype(dtype)


@dataclasses.dataclass(frozen=True)
class ModelGate:
    """The gain of a norm that only multiplies, and that uses only the means."""

    norm: ModelNorm

    def __call__(self, sums: Array, parameters: Sequence[Any]) -> Array:
        pixels = jnp.full_like(sums, math.prod(self.norm.shape[1:-1]))
        moments = [pixels, sums / pixels, jnp.zeros_like(sums)]
        return self.norm.rows(moments, parameters)[0][1]
