"""Finds a norm in the graph: an affine path whose coefficients may follow from its source's sums."""

import functools
from collections.abc import Sequence
from typing import Any

from ..._passes.base import accumulator_type
from ..graphs.formula import Formula, is_literal, is_plain
from ..graphs.graph import Node, Value, in_order
from .affine import Path, coefficients_of, steps_of
from .masks import Mask
from .model_norm import ModelNorm
from .sums import Sum


class FoundNorm:
    """The affine path from a source image, with the arithmetic from its sums to the coefficients."""

    def __init__(self, source: Value, path: Path, of_activation: Sequence[Value] = ()) -> None:
        """The operands of an activation that follows become further rows of the coefficients."""
        self.source, self.path = source, path
        self._results = [*coefficients_of(path), *of_activation]
        self.sums: dict[Node, Sum] = {}
        self.arithmetic: set[Node] = set()
        needed = list(self._results)
        for node in in_order([value.node for value in needed], self._needs):
            if node in self.sums or any(value.node in self.arithmetic for value in self._operands(node)):
                self.arithmetic.add(node)
                needed += self._operands(node)
        outside = (value for value in needed if value.node not in self.arithmetic and not is_literal(value))
        self.parameters = list(dict.fromkeys(outside))

        self.uses_moments = bool(self.sums)
        self._affine_nodes = [*path, *(node for found in self.sums.values() for node in found.affine_nodes)]
        coefficients = [*coefficients_of(self._affine_nodes), *of_activation]
        self._varies = any(value.shape[:1] > (1,) for value in coefficients)
        self.per_sample = self._varies or any(node.params["per_sample"] for node in self.sums)
        samples, *_, channels = source.shape
        self.moments = Value(
            (3, samples, channels) if self.per_sample else (3, channels), accumulator_type(source.dtype)
        )

    def _operands(self, node: Node) -> list[Value]:
        """The search for sums passes through plain work on small values only."""
        if node in self.sums:
            return coefficients_of(self.sums[node].affine_nodes)
        is_small = not any(value.is_image for value in (*node.inputs, *node.outputs))
        return node.inputs if is_small and is_plain(node) else []

    def _needs(self, node: Node) -> list[Node]:
        found = Sum.read(node, self.source)
        if found and (not self.sums or found.mask == self.mask):  # One pass has one mask.
            self.sums[node] = found
        return [value.node for value in self._operands(node)]

    @property
    def mask(self) -> Mask | None:
        return next((found.mask for found in self.sums.values()), None)

    @property
    def name(self) -> str:
        return f"masked {self._kind}" if self.mask else self._kind

    @property
    def _kind(self) -> str:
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
        return set(steps_of(self.path)) <= {"add", "sub"}

    @property
    def only_centres(self) -> bool:
        """Whether it is linear in its source, as subtracting a mean is."""
        gains = coefficients_of([node for node in self._affine_nodes if node.op in ("mul", "div")])
        are_linear = self.uses_moments and all(found.is_linear for found in self.sums.values())
        return are_linear and self.arithmetic.isdisjoint(gain.node for gain in gains)

    @property
    def bias_type(self) -> Any:
        """A bias is narrow only if the model's is, since it may cancel what it is added to."""
        types = [value.dtype for value in coefficients_of(self.path)]
        return self.source.dtype if types == [self.source.dtype] else self.moments.dtype

    @functools.cached_property
    def image_nodes(self) -> set[Node]:
        """The work on images that this norm replaces."""
        return {*self.path, *(node for found in self.sums.values() for node in found.nodes)}

    def cut_out(self) -> ModelNorm:
        """From now on its sums come from `self.moments`, for the norm itself and for any other user."""
        for found in self.sums.values():
            found.take_from(self.moments)
        return ModelNorm(
            name=self.name,
            uses_moments=self.uses_moments,
            per_sample=self.per_sample,
            mask_multiplies=bool(self.mask and self.mask.multiplies),
            shape=self.source.shape,
            dtype=self.source.dtype,
            steps=steps_of(self.path),
            formula=Formula.between([self.moments, *self.parameters], self._results),
        )
