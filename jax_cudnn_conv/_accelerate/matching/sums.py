"""Sums over an image's pixels that follow from the moments of a source, of which the image is affine."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._passes.norm import rows_of, stack_rows
from ..graphs.graph import Node, Value, define
from .affine import Affine, Path, Steps, coefficients_of, holds, steps_of, walk_back
from .masks import Mask, mask_of


@dataclasses.dataclass
class Sum:
    """A "sum" or "moments" node."""

    node: Node
    outer: Path  # From the product, or else from the source, to what is summed.
    product: Node | None = None
    factors: Sequence[Path] = ()
    mask: Mask | None = None  # It is the last step before the sum.

    @classmethod
    def read(cls, node: Node, source: Value) -> "Sum | None":
        if node.op not in ("sum", "moments"):
            return None
        summed = node.inputs[0]
        if found := cls._of(node, summed, source):
            return found
        mask = mask_of(summed) if node.op == "sum" else None
        found = cls._of(node, mask.image, source) if mask else None
        return dataclasses.replace(found, mask=mask) if found else None

    @classmethod
    def _of(cls, node: Node, summed: Value, source: Value) -> "Sum | None":
        root, outer = walk_back(summed, source)
        if root is source:
            return cls(node, outer)
        is_square = root.op == "square" or (root.op == "integer_pow" and root.node.params["y"] == 2)
        if node.op == "moments" or not (is_square or root.op == "mul") or not holds(root.dtype, source.dtype):
            return None
        walks = [walk_back(factor, source) for factor in (root.node.inputs[0], root.node.inputs[-1])]
        if any(start is not source for start, _ in walks):
            return None
        return cls(node, outer, root.node, [path for _, path in walks])

    @property
    def affine_nodes(self) -> list[Node]:
        return [*self.outer, *(node for path in self.factors for node in path)]

    @property
    def nodes(self) -> list[Node]:
        optional = self.product, self.mask.node if self.mask else None
        return [self.node, *self.affine_nodes, *filter(None, optional)]

    @property
    def is_linear(self) -> bool:
        return self.node.op == "sum" and self.product is None

    def take_from(self, moments: Value) -> None:
        (result,), params = self.node.outputs, self.node.params
        paths = tuple(map(steps_of, (self.outer, *self.factors)))
        recipe = _Recipe(paths, params["per_sample"], params.get("finish"), result.dtype)
        operands = [moments, *coefficients_of(self.affine_nodes)]
        function = functools.partial(_from_moments, recipe)
        define(result, "from_moments", operands, function, self.node.origin, recipe=recipe)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    paths: tuple[Steps, ...]  # The outer one, and then those of any factors.
    per_sample: bool
    finish: Callable[[Array], Array] | None  # Gives a sum the model's shape. Moments need none.
    dtype: np.dtype


@functools.partial(jax.jit, static_argnums=0)
def _from_moments(recipe: _Recipe, moments: Any, *coefficients: Any) -> Array:
    """The moments are three rows, each (C,) or (N, C), and no mean is squared uncentred."""
    count, mean, var = map(jnp.atleast_2d, rows_of(moments))
    remaining = iter(coefficients)
    outer, *factors = (
        Affine.along(steps, [next(remaining) for _ in steps], mean.dtype) for steps in recipe.paths
    )
    if factors:
        first, second = factors
        # Beside an infinite mean the variance is NaN, but a sum of squares is infinite.
        mean = first.scaled(second.scaled(jnp.where(jnp.isinf(mean), 0, var))) + first(mean) * second(mean)
    mean = outer(mean)
    if recipe.finish:
        sums = count * mean
        return recipe.finish(sums if recipe.per_sample else sums.sum(0)).astype(recipe.dtype)
    var = outer.scaled(outer.scaled(var))
    if not recipe.per_sample:
        common = mean.mean(0, keepdims=True)
        count, mean, var = count.sum(0), common[0], (var + jnp.square(mean - common)).mean(0)
    return stack_rows([count, mean, var]).astype(recipe.dtype)
