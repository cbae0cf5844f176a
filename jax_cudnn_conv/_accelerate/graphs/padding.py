"""Hands explicit padding to the convolution or pool that follows, so that nothing is copied."""

import dataclasses
import functools
import math

from ..._passes.geometry import Geometry
from ..._passes.pool import MaxPool
from ..._primitive.primitive import run_pass
from .graph import Graph, Node, Value, define
from .windows import running


def _without(padded: Value, geometry: Geometry) -> Geometry:
    """The same windows, over the image before it was padded."""
    axes = [
        axis._replace(size=axis.size - before - after, before=axis.before + before, after=axis.after + after)
        for axis, (before, after) in zip(geometry.axes, padded.node.params["pairs"])
    ]
    return Geometry.of(axes, geometry.groups)


def _into_convolution(node: Node) -> bool:
    padded, conv = node.inputs[0], node.params["pass_"]
    if conv.op != "fprop" or padded.node.params["fill"] != 0:
        return False
    conv = dataclasses.replace(conv, geometry=_without(padded, conv.geometry))
    node.inputs[0], node.params["pass_"] = padded.operand, conv
    node.apply = functools.partial(run_pass, conv)
    return True


def _is_rectified(x: Value) -> bool:
    """Whether x is never negative, and has no slope where it ties with a zero."""
    activation = x.node.params["activation"] if x.op == "activation" else None
    return activation is not None and activation.name in ("relu", "relu6") and not activation.program


def _into_pool(node: Node) -> bool:
    (padded,), chain = node.inputs, node.params["chain"]
    geometry, fill = _without(padded, chain.pool.geometry), padded.node.params["fill"]
    if isinstance(chain.pool, MaxPool):
        sees_pixels = not any(axis.has_empty_window for axis in geometry.axes)
        is_same = fill == -math.inf or (sees_pixels and _is_rectified(padded.operand))
    else:
        is_same = fill == 0
    if is_same:
        chain = dataclasses.replace(chain, pool=dataclasses.replace(chain.pool, geometry=geometry))
        define(node.outputs[0], "pool", [padded.operand], running(chain), node.origin, chain=chain)
    return is_same


def fold_padding(graph: Graph) -> None:
    folds = {"conv": _into_convolution, "pool": _into_pool}
    for y in (node.outputs[0] for node in graph.nodes() if node.op in folds):
        while y.operand.op == "constant_pad" and folds[y.op](y.node):
            pass
