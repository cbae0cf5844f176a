"""A norm as the model wrote it. Its own small arithmetic, from sums to coefficients, is kept as it is."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._fusion.norms import Norm
from ..._passes.base import accumulator_type
from ..._passes.norm import stack_rows
from ..graphs.graph import Node, Value, define, evaluate, in_order
from .affine import Affine, Path, Sum, coefficients_of


class ModelNorm(Norm):
    """The affine path from a source image, with the arithmetic from its sums to the coefficients."""

    def __init__(self, source: Value, path: Path) -> None:
        self.source, self.path = source, path
        self.sums: dict[Node, Sum] = {}
        self.arithmetic: set[Node] = set()
        needed = coefficients_of(path)
        for node in in_order([value.node for value in needed], self._needs):
            if node in self.sums or any(value.node in self.arithmetic for value in self._operands(node)):
                self.arithmetic.add(node)
                needed += self._operands(node)
        outside = (value for value in needed if value.node not in self.arithmetic and value.op != "constant")
        self.parameters = list(dict.fromkeys(outside))

        self.uses_moments = bool(self.sums)
        steps = [*path, *(step for found in self.sums.values() for step in found.steps)]
        self._varies = any(value.shape[:1] > (1,) for value in coefficients_of(steps))
        self.per_sample = self._varies or any(node.params["per_sample"] for node in self.sums)
        samples, *_, channels = source.shape
        self.moments = Value(
            (3, samples, channels) if self.per_sample else (3, channels), accumulator_type(source.dtype)
        )

    def _operands(self, node: Node) -> list[Value]:
        """The search for sums passes through small values only."""
        if node in self.sums:
            return coefficients_of(self.sums[node].steps)
        is_small = not any(value.is_image for value in (*node.inputs, *node.outputs))
        return node.inputs if is_small and not node.has_effects else []

    def _needs(self, node: Node) -> list[Node]:
        if found := Sum.read(node, self.source):
            self.sums[node] = found
        return [value.node for value in self._operands(node)]

    @property
    def name(self) -> str:  # type: ignore[override]
        squares = [node for node, found in self.sums.items() if not found.is_linear]
        if not squares:
            return "gate" if self.sums else "scale and shift"
        if not any(node.params["per_sample"] for node in squares) or not self._varies:
            return "batch norm"
        has_groups = any(
            node.op == "moments" or node.outputs[0].size < self.moments.size // 3 for node in squares
        )
        return "group norm" if has_groups else "instance norm"

    @property
    def only_adds(self) -> bool:
        steps = (node for node in self.path if node.op != "convert_element_type")
        return all(node.op == "add" or (node.op == "sub" and node.inputs[0].is_image) for node in steps)

    @functools.cached_property
    def image_nodes(self) -> set[Node]:
        """The work on images that this norm replaces."""
        return {*self.path, *(node for found in self.sums.values() for node in found.nodes)}

    def claim_sums(self) -> None:
        """From now on they come from `self.moments`, for the norm itself and for any other user."""
        for node, found in self.sums.items():
            operands = [self.moments, *coefficients_of(found.steps)]
            define(node.outputs[0], "from_moments", operands, found.from_moments, node.origin)

    def affine(self, moments: Array | None, parameters: Sequence[Any]) -> Affine:
        needed = coefficients_of(self.path)
        arrays = evaluate(needed, {self.moments: moments, **dict(zip(self.parameters, parameters))})
        return Affine.along(self.path, dict(zip(needed, arrays)), self.moments.dtype)

    def coefficients(self, moments: Any, parameters: Any) -> tuple[Array, Any]:
        shape = (self.source.shape[0] if self.per_sample else 1, self.source.shape[-1])
        zeros = (
            jnp.zeros(shape, self.moments.dtype)
            if moments is None
            else jnp.zeros_like(moments[0]).reshape(shape)
        )
        return self.affine(moments, parameters).rows(zeros).reshape(self.moments.shape), None

    def as_gate(self, sums: Array, parameters: Any) -> Array:
        """The gain of a norm that only multiplies, and that uses only the means."""
        pixels = jnp.full_like(sums, self.source.size // sums.size)
        return self.coefficients(stack_rows([pixels, sums / pixels, jnp.zeros_like(sums)]), parameters)[0][1]

    def as_bias(self, *parameters: Any) -> Array:
        """The shift of a norm that only adds."""
        rows, _ = self.coefficients(None, parameters)
        return -rows[0].astype(self.source.dtype)
