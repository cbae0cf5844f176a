"""Finds nearest upsampling, which is written as a gather or as a broadcast and a reshape."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._passes.geometry import Shape
from . import numbers
from .graph import Graph, Value, define


def _gathered(y: Value) -> tuple[Value, Shape] | None:
    (x, indices), dimensions = y.node.inputs, y.node.params["dimension_numbers"]
    if len(dimensions.start_index_map) != 1 or len(x.shape) != len(y.shape):
        return None
    (axis,) = dimensions.start_index_map
    others = tuple(i for i in range(len(x.shape)) if i != axis)
    if (dimensions.collapsed_slice_dims, dimensions.offset_dims) != ((axis,), others):
        return None
    factor, table = y.shape[axis] // x.shape[axis], numbers.constant(indices)
    if table is None or not np.array_equal(table.ravel(), np.arange(x.shape[axis]).repeat(factor)):
        return None
    return x, tuple(factor if i == axis else 1 for i in range(len(x.shape)))


def _broadcast(y: Value) -> tuple[Value, Shape] | None:
    spread = y.operand
    if spread.op != "broadcast_in_dim" or y.node.params["dimensions"] is not None:
        return None
    x = spread.operand
    own = {axis for axis, size in zip(spread.node.params["broadcast_dimensions"], x.shape) if size > 1}
    # Indexing with None adds axes of size 1 beforehand.
    while (
        len(x.shape) > len(y.shape) and x.op in ("broadcast_in_dim", "reshape") and x.operand.size == x.size
    ):
        if x.node.params.get("dimensions") or _long_axes(x.operand.shape) != _long_axes(x.shape):
            return None
        x = x.operand
    if len(x.shape) != len(y.shape) or any(after % before for before, after in zip(x.shape, y.shape)):
        return None
    factors = tuple(after // before for before, after in zip(x.shape, y.shape))
    # Each axis must be followed by its copies.
    expected = [pair for size, factor in zip(x.shape, factors) for pair in ((size, True), (factor, False))]
    found = [(size, axis in own) for axis, size in enumerate(spread.shape)]
    return (x, factors) if [p for p in found if p[0] > 1] == [p for p in expected if p[0] > 1] else None


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _repeat(factors: Shape, x: Array) -> Array:
    for axis, factor in enumerate(factors):
        x = jnp.repeat(x, factor, axis) if factor > 1 else x
    return x


def find_repeats(graph: Graph) -> None:
    """Gives each one node, whose op is "repeat", with a factor for every axis."""
    readers = {"gather": _gathered, "reshape": _broadcast}
    for node in graph.nodes():
        if node.op not in readers or len((y := node.outputs[0]).shape) < 3 or not y.size:
            continue
        if not (found := readers[node.op](y)) or math.prod(found[1]) == 1:
            continue
        x, factors = found
        if y.shape != tuple(size * factor for size, factor in zip(x.shape, factors)):
            continue
        if x.op == "repeat":
            x, factors = x.operand, tuple(a * b for a, b in zip(x.node.params["factors"], factors))
        define(y, "repeat", [x], functools.partial(_repeat, factors), node.origin, factors=factors)
