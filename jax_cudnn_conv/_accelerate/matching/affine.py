"""Images that are a source image scaled and shifted channel by channel, and sums of their products."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._passes.base import FLOAT_TYPES
from ..._passes.norm import rows_of, stack_rows
from ..graphs.graph import Node, Value

Path = list[Node]  # Affine nodes, from the source onwards.


def holds(dtype: Any, other: Any) -> bool:
    """Whether a cast from `other` to `dtype` loses nothing."""
    return dtype == other or (dtype in FLOAT_TYPES and dtype.itemsize > other.itemsize)


def is_per_channel(value: Value) -> bool:
    """Of an elementwise node's operand. It may differ among samples too."""
    return not value.is_image and set(value.shape[1:-1]) <= {1}


def parent(image: Value) -> Value | None:
    """The image of which this one is an affine function, in one step."""
    node = image.node
    if image.dtype not in FLOAT_TYPES or not node.inputs:
        return None
    if node.op == "convert_element_type":
        return image.operand if image.operand.is_image and image.operand.dtype in FLOAT_TYPES else None
    if node.op in ("add", "sub", "mul", "div"):
        for x, other in (node.inputs, node.inputs[::-1])[: 1 if node.op == "div" else 2]:
            if x.is_image and x.shape == image.shape and is_per_channel(other):
                return x
    return None


def walk_back(image: Value, source: Value) -> tuple[Value, Path]:
    """The source, or else the earliest image of which this one is affine, and the path from there."""
    path: Path = []
    while image is not source and holds(image.dtype, source.dtype) and (earlier := parent(image)):
        path.insert(0, image.node)
        image = earlier
    return image, path


def coefficients_of(nodes: Sequence[Node]) -> list[Value]:
    return [value for node in nodes for value in node.inputs if not value.is_image]


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


class Affine(NamedTuple):
    """`(z - center) * gain + shift`, with arrays that broadcast to (N, C). None leaves a step out."""

    center: Any = None
    gain: Any = None
    shift: Any = None

    @classmethod
    def along(cls, path: Path, arrays: Mapping[Value, Any], dtype: Any) -> "Affine":
        affine = cls()
        for node in path:
            for value in coefficients_of([node]):
                term = jnp.asarray(arrays[value], dtype).reshape(value.shape[:1] + value.shape[-1:])
                if node.op in ("mul", "div"):
                    affine = affine.times(term if node.op == "mul" else 1 / term)
                elif node.op == "add":
                    affine = affine.plus(term)
                elif value is node.inputs[0]:
                    affine = affine.times(-1.0).plus(term)
                else:
                    affine = affine.plus(-term)
        return affine

    def times(self, factor: Any) -> "Affine":
        return Affine(
            self.center, _times(self.gain, factor), None if self.shift is None else self.shift * factor
        )

    def plus(self, term: Array) -> "Affine":
        """What is added before any scaling goes into the center, where it loses no digits."""
        if self.gain is None:
            return self._replace(center=_plus(self.center, -term))
        return self._replace(shift=_plus(self.shift, term))

    def rows(self, zeros: Array) -> Array:
        """Center, gain and shift. Adding the zeros broadcasts them, and keeps the batch's sharding."""
        gain = 1.0 if self.gain is None else self.gain
        return stack_rows([_plus(row, zeros) for row in (self.center, gain, self.shift)])

    def __call__(self, z: Array) -> Array:
        return _plus(_times(z if self.center is None else z - self.center, self.gain), self.shift)


@dataclasses.dataclass
class Sum:
    """A "sum" or "moments" node that follows from the source's moments."""

    node: Node
    outer: Path  # From the product, or else from the source, to what is summed.
    product: Node | None = None
    factors: Sequence[Path] = ()

    @classmethod
    def read(cls, node: Node, source: Value) -> "Sum | None":
        if node.op not in ("sum", "moments"):
            return None
        root, outer = walk_back(node.inputs[0], source)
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
    def steps(self) -> list[Node]:
        return [*self.outer, *(node for path in self.factors for node in path)]

    @property
    def nodes(self) -> list[Node]:
        return [self.node, *self.steps, *filter(None, [self.product])]

    @property
    def is_linear(self) -> bool:
        return self.node.op == "sum" and self.product is None

    def from_moments(self, moments: Array, *coefficients: Any) -> Array:
        """The node's result. The moments are (3, C) or (3, N, C), and no mean is squared uncentred."""
        (result,), per_sample = self.node.outputs, self.node.params["per_sample"]
        arrays = dict(zip(coefficients_of(self.steps), coefficients))
        count, mean, var = rows_of(moments.reshape(3, *moments.shape[1:-1] or (1,), moments.shape[-1]))
        outer, *factors = (Affine.along(path, arrays, mean.dtype) for path in (self.outer, *self.factors))
        if factors:
            first, second = factors
            mean = _times(_times(var, first.gain), second.gain) + first(mean) * second(mean)
        mean = outer(mean)
        if self.node.op == "sum":
            sums = count * mean
            return self.node.params["finish"](sums if per_sample else sums.sum(0)).astype(result.dtype)
        var = _times(_times(var, outer.gain), outer.gain)
        if not per_sample:
            common = mean.mean(0, keepdims=True)
            count, mean, var = count.sum(0), common[0], (var + jnp.square(mean - common)).mean(0)
        return stack_rows([count, mean, var]).astype(result.dtype)
