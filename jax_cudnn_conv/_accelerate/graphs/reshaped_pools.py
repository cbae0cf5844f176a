"""Finds pooling that is written as a reshape and a reduction."""

import functools
import math

from jax import Array

from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.geometry import Shape
from . import numbers
from .graph import Graph, Node, Users, Value, define
from .images import view

_MOST_TAPS = 64  # One thread of ours takes a whole window, and XLA shares a larger one among several.


def _window(x: Value, reduction: Node) -> Shape | None:
    """For each axis of x, how many neighbours the reduction of its reshaped form takes together."""
    split, y = reduction.inputs[0], reduction.outputs[0]
    if len(x.shape) != len(y.shape) or any(before % after for before, after in zip(x.shape, y.shape)):
        return None
    window = tuple(before // after for before, after in zip(x.shape, y.shape))
    # Each axis must be followed by its window.
    expected = [pair for size, taps in zip(y.shape, window) for pair in ((size, False), (taps, True))]
    found = [(size, axis in reduction.params["axes"]) for axis, size in enumerate(split.shape)]
    return window if [p for p in found if p[0] > 1] == [p for p in expected if p[0] > 1] else None


def _only_user(value: Value, users: Users, op: str) -> Node | None:
    return next((user for user in users[value] if user.op == op and len(users[value]) == 1), None)


def _end_of_sum(total: Value, users: Users, x: Value) -> tuple[Value, float]:
    """After the division of a mean and the cast back to a half type, with the factor up to there."""
    y, scale = total, 1.0
    if (division := _only_user(y, users, "div")) and division.outputs[0].shape == y.shape:
        divisor = numbers.scalar(division.inputs[1])
        if divisor and divisor >= 1:
            y, scale = division.outputs[0], 1 / divisor
    if y.dtype != x.dtype and (cast := _only_user(y, users, "convert_element_type")):
        y = cast.outputs[0]
    return y, scale


def _as_written(reduction: str, shape: Shape, axes: Shape, scale: float, x: Array) -> Array:
    """For where no pass of ours takes it. Mixed precision may have changed x's type."""
    if reduction == "reduce_max":
        return x.reshape(shape).max(axes)
    return (x.reshape(shape).sum(axes, accumulator_type(x.dtype)) * scale).astype(x.dtype)


def _before_reshape(reduction: Node, users: Users) -> Value | None:
    """The array whose reshaped, and perhaps widened, form only this reduction uses."""
    split = reduction.inputs[0]
    is_widened = split.op == "convert_element_type" and split.dtype == accumulator_type(split.operand.dtype)
    if is_widened and len(users[split]) == 1:
        split = split.operand
    if split.op != "reshape" or len(users[split]) > 1 or not view(split.node):
        return None
    return split.operand if split.dtype in FLOAT_TYPES and split.size and not split.is_weakly_typed else None


def _read(reduction: Node, users: Users) -> None:
    (split,), (y,), scale = reduction.inputs, reduction.outputs, 1.0
    if not (x := _before_reshape(reduction, users)) or not (window := _window(x, reduction)):
        return
    # A reduction of whole axes is a statistic, as a norm or a gate takes.
    if all(taps in (1, size) for taps, size in zip(window, x.shape)) or math.prod(window) > _MOST_TAPS:
        return
    if reduction.op == "reduce_sum":
        y, scale = _end_of_sum(y, users, x)
    if y.dtype != x.dtype:
        return
    function = functools.partial(_as_written, reduction.op, split.shape, reduction.params["axes"], scale)
    ones = (1,) * len(window)
    define(
        y,
        reduction.op.replace("reduce", "reduce_window"),
        [x],
        function,
        y.node.origin,
        window_dimensions=window,
        window_strides=window,
        padding=((0, 0),) * len(window),
        base_dilation=ones,
        window_dilation=ones,
        scale=scale,
        shares_ties=reduction.op == "reduce_max",
    )


def find_reshaped_pools(graph: Graph) -> None:
    """Gives each the node of a `reduce_window`, with two more params: `scale` and `shares_ties`."""
    users = graph.users()
    for node in graph.nodes():
        if node.op in ("reduce_max", "reduce_sum") and len(node.outputs[0].shape) > 2:
            _read(node, users)
