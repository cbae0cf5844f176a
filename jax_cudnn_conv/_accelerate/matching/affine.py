"""Images that are a source image scaled and shifted channel by channel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..graphs.graph import Node, Value

Path = list[Node]  # Affine nodes, from the source onwards.
Steps = tuple[str, ...]  # What a path does with each of its coefficients.


def holds(dtype: Any, stored: Any) -> bool:
    """Whether a chain of images of the `stored` type may do work that the model does in `dtype`.

    A narrower type would be meant to round, and a wider one than the accumulator's to keep more digits.
    """
    return dtype in (stored, accumulator_type(stored))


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


def earliest_source(image: Value) -> tuple[Value, Path]:
    """The earliest image of which this one is affine, with no other type between than it `holds`."""
    images = [image]
    while earlier := parent(images[0]):
        images.insert(0, earlier)
    while not all(holds(later.dtype, images[0].dtype) for later in images):
        images.pop(0)
    return images[0], [later.node for later in images[1:]]


def coefficients_of(nodes: Sequence[Node]) -> list[Value]:
    return [value for node in nodes for value in node.inputs if not value.is_image]


def steps_of(path: Path) -> Steps:
    nodes = (node for node in path if node.op != "convert_element_type")
    return tuple("sub_from" if node.op == "sub" and node.inputs[1].is_image else node.op for node in nodes)


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


def as_row(coefficient: Any, dtype: Any) -> Array:
    """With a shape that broadcasts to (N, C)."""
    array = jnp.asarray(coefficient, dtype)
    return array.reshape(array.shape[:1] + array.shape[-1:])


class Affine(NamedTuple):
    """`(z - center) * gain + shift`, with arrays that broadcast to (N, C). None leaves a step out."""

    center: Any = None
    gain: Any = None
    shift: Any = None

    @classmethod
    def along(cls, steps: Steps, coefficients: Sequence[Any], dtype: Any) -> "Affine":
        affine = cls()
        for step, coefficient in zip(steps, coefficients, strict=True):
            term = as_row(coefficient, dtype)
            if step in ("mul", "div"):
                affine = affine.times(term if step == "mul" else 1 / term)
            elif step == "sub_from":
                affine = affine.times(-1.0).plus(term)
            else:
                affine = affine.plus(term if step == "add" else -term)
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

    def rows(self, zeros: Array, *further: Array) -> list[Array]:
        """Center, gain and shift come first. The zeros broadcast them, and keep the batch's sharding."""
        gain = 1.0 if self.gain is None else self.gain
        return [_plus(row, zeros) for row in (self.center, gain, self.shift, *further)]

    def scaled(self, array: Array) -> Array:
        return _times(array, self.gain)

    def __call__(self, z: Array) -> Array:
        return _plus(self.scaled(z if self.center is None else z - self.center), self.shift)
