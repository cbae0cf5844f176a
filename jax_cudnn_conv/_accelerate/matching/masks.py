"""Masks that leave pixels out of a sum: `where(mask, x, 0)`, or a product with ones and zeros."""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..graphs import numbers
from ..graphs.graph import Node, Value, define, in_order
from .affine import parent

# These keep each element in its place in memory.
_IN_PLACE = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient"}
# These make ones and zeros of nothing but ones and zeros.
_KEEPING_BITS = _IN_PLACE.union(
    "as_image concatenate from_image max min mul pvary rev slice transpose".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Mask:
    """Equal ones are the same mask, though the model may broadcast it anew for each sum."""

    origin: Hashable
    multiplies: bool
    value: Value = dataclasses.field(compare=False)
    node: Node = dataclasses.field(compare=False)  # It applies the mask to the image.
    image: Value = dataclasses.field(compare=False)

    def for_passes(self) -> Value:
        """With a boolean for each pixel."""
        shape = (*self.image.shape[:-1], 1)

        def spread(array: Array) -> Array:
            return jnp.zeros(shape, bool) | array.astype(bool)

        return define(Value(shape, np.dtype(bool)), "mask", [self.value], spread, self.node.origin)


def _bits_needed(node: Node) -> list[Node] | None:
    """The nodes that must give ones and zeros for this one to. None if that would not be enough."""
    if node.outputs[0].dtype == np.bool_:
        return []
    if node.op == "sub" and numbers.scalar(node.inputs[0]) == 1:
        return [node.inputs[1].node]
    return [value.node for value in node.inputs] if node.op in _KEEPING_BITS else None


def _holds_bits(value: Value) -> bool:
    nodes = in_order([value.node], lambda node: _bits_needed(node) or [])
    return all(len(node.outputs) == 1 and _bits_needed(node) is not None for node in nodes)


def _origin(value: Value) -> Hashable:
    steps: list[Hashable] = [value.shape]
    while value.op == "as_image" or (value.op in _IN_PLACE and _keeps_elements(value)):
        if value.op == "as_image":
            steps.append((value.node.params["layout"], value.operand.shape))
        value = value.operand
    return value, *steps


def _keeps_elements(value: Value) -> bool:
    is_cast = value.op == "convert_element_type"
    may_round = is_cast and value.operand.dtype != np.bool_
    return value.operand.size == value.size and not may_round and not value.node.params.get("dimensions")


def mask_of(masked: Value) -> Mask | None:
    """If this image is another one, with zeros where a mask is false."""
    node = masked.node
    if node.op == "select_n" and len(node.inputs) == 3:
        mask, zero, image = node.inputs
        if mask.dtype == np.bool_ and numbers.scalar(zero) == 0 and _masks_pixels(mask, image):
            return Mask(_origin(mask), False, mask, node, image)
    if node.op == "mul" and not parent(masked):
        for image, mask in (node.inputs, node.inputs[::-1]):
            if _masks_pixels(mask, image) and _holds_bits(mask):
                return Mask(_origin(mask), True, mask, node, image)
    return None


def why_no_mask(sum_: Node) -> str:
    """For a sum of squares that are weighted or selected, but not by a mask that we take."""
    summed = sum_.inputs[0]
    if summed.op not in ("mul", "select_n") or parent(summed) or mask_of(summed):
        return ""
    if summed.op == "select_n":
        return "" if summed.operand.shape[-1:] <= (1,) else "its mask differs among the channels"
    if any(value.shape != summed.shape for value in summed.node.inputs):
        return "its weights may be other than 0 and 1, unlike those that are made of booleans"
    return ""


def _masks_pixels(mask: Value, image: Value) -> bool:
    """With a mask for each channel, our kernels would load one element at a time."""
    fits = image.is_image and np.broadcast_shapes(mask.shape, image.shape) == image.shape
    return fits and mask.shape[-1:] <= (1,)
