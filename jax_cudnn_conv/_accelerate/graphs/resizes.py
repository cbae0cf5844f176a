"""Finds interpolation, which `jax.image` writes as a product with a matrix for each axis."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._passes.resample import TYPES, Taps
from . import numbers
from .graph import Graph, Node, Value, define, in_order

_LARGEST_MATRIX = 2**22
_MOST_TAPS = 4  # For each pixel of the longer side, as a cubic has.


def _is_made_from_indices(matrix: Value) -> bool:
    """A dense layer's kernel may be a constant too, but never comes from positions."""
    return matrix.is_constant and any(node.op == "iota" for node in in_order([matrix.node]))


def _taps_of(matrix: Value, summed_axis: int) -> Taps | str:
    if matrix.size > _LARGEST_MATRIX:
        return f"its matrix has over {_LARGEST_MATRIX} weights"
    if (weights := numbers.constant(matrix, _LARGEST_MATRIX)) is None:
        return "its weights are not simple arithmetic on positions"
    weights = np.moveaxis(np.broadcast_to(weights, matrix.shape), summed_axis, 0)
    if np.count_nonzero(weights) > _MOST_TAPS * max(matrix.shape):
        return f"it has over {_MOST_TAPS} weights for each pixel"
    return Taps.of_matrix(weights.astype(np.float32))


def _as_product(axis: int, summed_axis: int, precision: Any, x: Array, matrix: Array) -> Array:
    product = lax.dot_general(x, matrix, (([axis], [summed_axis]), ([], [])), precision)
    return jnp.moveaxis(product, -1, axis)


def _read(node: Node, side: int) -> None:
    """`side` says which operand may be the matrix."""
    (y,), matrix, x = node.outputs, node.inputs[side], node.inputs[1 - side]
    summed, (batch, _) = node.params["dimension_numbers"]
    if batch or len(summed[0]) != 1 or len(matrix.shape) != 2 or len(x.shape) < 3 or x.is_constant:
        return
    (summed_axis,), (axis,) = summed[side], summed[1 - side]
    is_plain = x.dtype == matrix.dtype == y.dtype and y.dtype in TYPES and not y.is_weakly_typed
    if not (is_plain and y.size and x.shape[axis] > 1 and _is_made_from_indices(matrix)):
        return
    # The result's axes are the first operand's that are left, and then the second's.
    order = [i for i in range(len(x.shape)) if i != axis]
    order.insert(0 if side == 0 else len(order), axis)
    spec = x.aval.sharding.spec
    if spec[axis] or any(matrix.aval.sharding.spec) or [spec[i] for i in order] != [*y.aval.sharding.spec]:
        node.refusal = "explicit axes split it"
        return
    if isinstance(taps := _taps_of(matrix, summed_axis), str):
        node.refusal = taps
        return
    shape = (*x.shape[:axis], taps.outputs, *x.shape[axis + 1 :])
    resized = Value(shape, y.dtype, x.aval.update(shape=shape, weak_type=False))
    function = functools.partial(_as_product, axis, summed_axis, node.params["precision"])
    define(resized, "resize", [x, matrix], function, node.origin, taps={axis: taps})
    transpose = functools.partial(lax.transpose, permutation=order)
    define(y, "transpose", [resized], transpose, node.origin, permutation=tuple(order))


def find_resizes(graph: Graph) -> None:
    """Gives each axis one node, whose op is "resize", with its taps."""
    for node in graph.nodes():
        if node.op == "dot_general":
            _read(node, side=0 if node.inputs[0].is_constant else 1)
