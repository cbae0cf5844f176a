"""pdequinox's DilatedResNet on a periodic grid, in Equinox: channels first, with circular padding."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import values

FIELDS = 2


class DilatedResNet(eqx.Module):
    lift: eqx.nn.Conv2d
    blocks: list[list[tuple[eqx.nn.GroupNorm, eqx.nn.Conv2d]]]
    project: eqx.nn.Conv2d

    def __init__(self, width: int, blocks: int, rates: Sequence[int], key: Array) -> None:
        def conv(rate: int) -> eqx.nn.Conv2d:
            return eqx.nn.Conv2d(
                width, width, 3, padding=rate, dilation=rate, padding_mode="CIRCULAR", key=key
            )

        self.lift = eqx.nn.Conv2d(FIELDS, width, 1, key=key)
        self.blocks = [[(eqx.nn.GroupNorm(1, width), conv(rate)) for rate in rates] for _ in range(blocks)]
        self.project = eqx.nn.Conv2d(width, FIELDS, 1, key=key)

    def __call__(self, fields: Array) -> Array:
        x = self.lift(fields)
        for block in self.blocks:
            y = x
            for norm, conv in block:
                y = jax.nn.relu(conv(norm(y)))
            x = x + y
        return self.project(x)


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    width, blocks, rates = (4, 1, (1, 2, 1)) if tiny else (64, 2, (1, 2, 4, 8, 4, 2, 1))
    batch, side = (2, 8) if tiny else (20, 128)
    shapes = eqx.filter_eval_shape(DilatedResNet, width, blocks, rates, jax.random.key(0))
    parameters, static = eqx.partition(wrap(values.fill(shapes, output_axis=0)), eqx.is_array)

    def apply(parameters: Any, state: Any, x: Array) -> tuple[Array, Any]:
        model = eqx.combine(jax.tree.map(lambda leaf: leaf.astype(dtype), parameters), static)
        return jax.vmap(model)(x.astype(dtype)), state

    return Trainable(parameters, {}, apply), values.normal((batch, FIELDS, side, side))
