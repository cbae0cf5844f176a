"""A convolution pass as a cuDNN graph."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.base import is_half
from ..._passes.conv import ROLES
from ..._passes.geometry import Axis, Shape
from ..._passes.problem import Problem
from .. import native
from ..protocol import Route
from . import cudnn_graph, errata
from .cudnn_graph import GraphWriter, Step, listed


def _dims(problem: Problem, role: str) -> Shape:
    """cuDNN has no 1D convolution. It wants a kernel's output channels first, and ignores other strides."""
    shape = problem.shape(role)
    first, *spatial, last = (shape[-1], *shape[:-1]) if role == "w" else shape
    return (first, *[1] * (2 - len(spatial)), *spatial, last)


def graph(problem: Problem) -> str:
    epilogue, dtype = problem.pass_.epilogue, problem.dtype
    if epilogue.moments and (problem.options.deterministic or not is_half(dtype)):
        raise UnsupportedError(
            "sums of squares in cuDNN's epilogue are neither deterministic nor stable in float32"
        )
    axes = [Axis(1)] * (2 - problem.geometry.rank) + [axis.balanced() for axis in problem.geometry.axes]
    if any(min(axis.before, axis.after) < 0 for axis in axes):
        raise UnsupportedError("cuDNN has no negative padding")
    writer = GraphWriter(dtype, *errata.ruled_out(problem, native.gpu()))
    a_dims, b_dims, out_dims = (_dims(problem, role) for role in ROLES[problem.op])
    a, b = writer.input(a_dims, dtype), writer.input(b_dims, dtype)
    per_channel = (*[1] * (len(out_dims) - 1), out_dims[-1])
    addends = [writer.input(per_channel if v.ndim == 1 else out_dims, v.dtype) for v in problem.operands[2:]]
    out = writer.buffer(out_dims, problem.results[0].dtype)

    _, _, strides, before, after, dilation = zip(*axes)
    steps: list[Step] = [(problem.op, [b], [listed(values) for values in (before, after, strides, dilation)])]
    # cuDNN's precompiled engines want the residual before the bias.
    steps += [("add", [addend], []) for addend in reversed(addends)]
    if epilogue.activation:
        steps.append((epilogue.activation.name, [], [epilogue.activation.alpha]))
    writer.chain(a, steps, out)
    if epilogue.moments:
        for values in (out, writer.node("multiply", [out, out], [], writer.virtual(out))):
            writer.node("sum", [values], [], writer.buffer(per_channel, np.float32))
    return str(writer)


def buffers(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    """What the graph writes."""
    out = problem.results[0]
    sums = [jax.ShapeDtypeStruct(out.shape[-1:], np.float32)] * 2 * problem.pass_.epilogue.moments
    return [jax.ShapeDtypeStruct(out.shape, out.dtype), *sums]


def route(problem: Problem, engine: str, workspace: int) -> Route:
    out, *sums = buffers(problem)
    call = cudnn_graph.caller(problem.op, graph(problem), engine, workspace, [out, *sums])
    # As a layout rather than a transpose, XLA reorders the kernel inside the cast that usually makes it.
    last = len(out.shape) - 1
    layouts = {role: (last, *range(last)) if role == "w" else None for role in "xwy"}
    a_layout, b_layout, out_layout = (layouts[role] for role in ROLES[problem.op])

    def run(*operands: Array) -> list[Array]:
        result, *totals = call(
            operands,
            input_layouts=[a_layout, b_layout] + [None] * (len(operands) - 2),
            output_layouts=[out_layout] + [None] * (len(sums) + 1),
        )
        if not totals:
            return [result]
        count = float(math.prod(out.shape[:-1]))
        mean, mean_square = (total / count for total in totals)
        return [
            result,
            jnp.stack([jnp.full_like(mean, count), mean, jnp.maximum(mean_square - mean * mean, 0)]),
        ]

    return Route("cudnn", run, engine, workspace)
