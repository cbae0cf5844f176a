"""Moves a cast in front of a padding or an upsampling, so that it does not part that from its layer."""

import dataclasses

import jax.numpy as jnp

from ..._passes.base import FLOAT_TYPES
from .graph import Graph, Node, Users, Value
from .reading import is_elementwise


def _before_widening(x: Value, y: Value) -> Value | None:
    """What x has been widened from, if that has y's type."""
    is_widened = x.op == "convert_element_type" and x.operand.dtype.itemsize < x.dtype.itemsize
    return x.operand if is_widened and x.operand.dtype == y.dtype else None


def _may_swap(cast: Node, users: Users) -> bool:
    (copied,), (y,) = cast.inputs, cast.outputs
    if users[copied] != {cast} or not (y.is_image and y.dtype in FLOAT_TYPES and is_elementwise(cast)):
        return False
    if copied.op != "upsample":
        return copied.op == "constant_pad"
    if y.dtype == jnp.float16:  # A sum of gradients that the model keeps wide could overflow.
        return _before_widening(copied.operand, y) is not None
    # XLA widens for nothing in any work of its own.
    return y.dtype.itemsize <= copied.dtype.itemsize or all(user.op == "conv" for user in users[y])


def _swap(cast: Node, users: Users) -> None:
    (copied,), (y,) = cast.inputs, cast.outputs
    x = copied.operand
    if not (small := _before_widening(x, y)):
        small = Value(x.shape, y.dtype, is_image=True)
        earlier = dataclasses.replace(cast, inputs=[x], outputs=[small], origin=copied.node.origin)
        users[x] = users[x] - {copied.node} | {earlier}
    users[small].add(dataclasses.replace(copied.node, inputs=[small], outputs=[y]))
    if small.op == "convert_element_type" and _may_swap(small.node, users):
        _swap(small.node, users)


def cast_before_copying(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes():
        if node.op == "convert_element_type" and _may_swap(node, users):
            _swap(node, users)
