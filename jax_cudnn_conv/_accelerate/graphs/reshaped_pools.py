"""Finds pooling that is written as a reshape and a reduction."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.geometry import Shape
from . import numbers
from .graph import Graph, Node, Users, Value, define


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


def _pool(op: str, window: Shape, scale: float, x: Array) -> Array:
    """For where no pass of ours takes it."""
    split = x.reshape([part for size, taps in zip(x.shape, window) for part in (size // taps, taps)])
    axes = tuple(range(1, split.ndim, 2))
    if op == "reduce_max":
        return split.max(axes)
    return (jnp.sum(split, axes, accumulator_type(x.dtype)) * scale).astype(x.dtype)


def _read(reduction: Node, users: Users) -> None:
    split, (y,), scale = reduction.inputs[0], reduction.outputs, 1.0
    steps = [split]
    if split.op == "convert_element_type" and split.dtype == accumulator_type(split.operand.dtype):
        steps.append(split := split.operand)
    if split.op != "reshape" or split.node.params["dimensions"] is not None:
        return
    x = split.operand
    if x.dtype not in FLOAT_TYPES or not x.size or any(len(users[step]) > 1 for step in steps):
        return
    if not (window := _window(x, reduction)) or math.prod(window) == 1:
        return
    if reduction.op == "reduce_sum":
        y, scale = _end_of_sum(y, users, x)
    if y.dtype != x.dtype:
        return
    ones = (1,) * len(window)
    define(
        y,
        reduction.op.replace("reduce", "reduce_window"),
        [x],
        functools.partial(_pool, reduction.op, window, scale),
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
