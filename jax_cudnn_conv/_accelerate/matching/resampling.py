"""Arranges the passes that resize images and give them borders, so that they move the least memory."""

import dataclasses
import functools
import math

import jax.numpy as jnp

from ..._passes.geometry import Geometry
from ..._passes.resample import Resample
from ..._primitive.primitive import run_pass
from ..graphs.graph import Graph, Node, Users, Value, define
from ..graphs.windows import resampling

_MOST_TAPS_AT_ONCE = 100  # For each pixel of the smaller image. More are quicker one axis at a time.
_STORED = ("chain", "conv", "pool", "resample", "upsample")


def _is_quicker_before(conv: Node, users: Users) -> bool:
    """A 1x1 convolution commutes with a resize. In float16 a sum of gradients could overflow, though."""
    x, (y,), pass_ = conv.inputs[0], conv.outputs, conv.params["pass_"]
    if x.op != "resample" or users[x] != {conv} or x is conv.inputs[1] or x.dtype == jnp.float16:
        return False
    keeps_pixels = pass_.op == "fprop" and pass_.geometry.is_product
    return keeps_pixels and x.operand.size < x.size and y.size <= x.size


def _convolve_before(conv: Node, users: Users) -> Node:
    """Returns the convolution of the small image."""
    (resized, kernel), (y,), pass_ = conv.inputs, conv.outputs, conv.params["pass_"]
    x = resized.operand
    axes = [axis._replace(size=size) for axis, size in zip(pass_.geometry.axes, x.shape[1:])]
    pass_ = dataclasses.replace(pass_, geometry=Geometry.of(axes))
    small = Value((*x.shape[:-1], y.shape[-1]), y.dtype, is_image=True)
    apply = functools.partial(run_pass, pass_)
    earlier = Node("conv", [x, kernel], [small], apply, conv.origin, {"pass_": pass_})
    origin = dataclasses.replace(resized.node.origin, position=conv.origin.position)
    users[x] = users[x] - {resized.node} | {earlier}
    users[small] = {dataclasses.replace(resized.node, inputs=[small], outputs=[y], origin=origin)}
    return earlier


def _joined(first: Resample, second: Resample) -> Resample | None:
    pairs = list(zip(first.axes, second.axes))
    if not all(a.is_identity or b.is_identity for a, b in pairs):
        return None
    axes = tuple(b if a.is_identity else a for a, b in pairs)
    taps = math.prod(along.count / min(along.inputs, along.outputs) for along in axes)
    return dataclasses.replace(second, axes=axes) if taps <= _MOST_TAPS_AT_ONCE else None


def arrange_resizes(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes():
        while node.op == "conv" and _is_quicker_before(node, users):
            node = _convolve_before(node, users)
    users = graph.users()
    for node in graph.nodes():
        if node.op != "resample" or (x := node.inputs[0]).op != "resample" or users[x] != {node}:
            continue
        if pass_ := _joined(x.node.params["pass_"], node.params["pass_"]):
            function = resampling("resize", pass_)
            define(node.outputs[0], "resample", [x.operand], function, node.origin, pass_=pass_)


def gather_borders(graph: Graph) -> None:
    """Only between our own passes, since XLA fuses a border with any work of its own."""
    users = graph.users()
    for node in graph.nodes():
        if node.op != "bordered":
            continue
        (x,), (y,), pass_ = node.inputs, node.outputs, node.params["pass_"]
        if sum(not taps.is_identity for taps in pass_.axes) < 2:
            node.refusal = "along one axis, XLA makes only one copy itself"
        elif x.op in _STORED and all(user.op in _STORED for user in users[y]):
            define(y, "resample", [x], resampling("padding", pass_), node.origin, pass_=pass_)
        else:
            node.refusal = "it is not between two of our passes, so XLA may fuse it with its own work"
