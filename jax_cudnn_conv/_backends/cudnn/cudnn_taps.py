"""fprop as a batch of matrix products, one for each tap, whose results are shifted and added.

Like unfolding it takes the kernel as it lies, and it fills a GPU even with few pixels.
"""

import math

import jax
import numpy as np
from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.problem import Problem
from ..._rewrites import unfold
from .. import native
from ..protocol import Route
from . import cudnn_graph, errata
from .cudnn_graph import GraphWriter


def applies(problem: Problem) -> bool:
    geometry = problem.geometry
    if problem.exact:  # As in cudnn_matmul.
        return False
    return (
        problem.op == "fprop" and max(*geometry.strides, geometry.groups) == 1 and not problem.pass_.epilogue
    )


def buffers(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    """What the graph writes."""
    shape = problem.geometry.taps, problem.pixels("x"), problem.channels_out
    return [jax.ShapeDtypeStruct(shape, problem.dtype)]


def scratch_bytes(problem: Problem) -> int:
    return buffers(problem)[0].size * problem.dtype.itemsize


def graph(problem: Problem) -> str:
    if not applies(problem):
        raise UnsupportedError("only a bare fprop without strides or groups runs tap by tap")
    taps, pixels, outs = buffers(problem)[0].shape
    writer = GraphWriter(problem.dtype, *errata.ruled_out(problem, native.gpu()))
    # cuBLAS's engine takes a stride of 0, but no batch of 1 to broadcast.
    x = writer.input((taps, pixels, problem.channels_in), problem.dtype, in_order=True, repeated=True)
    w = writer.input((taps, problem.channels_in, outs), problem.dtype, in_order=True)
    writer.node("matmul", [x, w], [], writer.buffer((taps, pixels, outs), problem.dtype, in_order=True))
    return str(writer)


def shifted_sum(problem: Problem, products: Array) -> Array:
    sources, pixels = unfold.sources(problem.geometry), math.prod(problem.geometry.input_size)
    images = np.arange(problem.geometry.taps) * problem.batch + np.arange(problem.batch)[:, None, None]
    table = np.where(sources < pixels, images * pixels + sources, math.prod(products.shape[:2]))
    return unfold.sum_of_rows(products[None], table, problem.channels_out).reshape(problem.shape("y"))


def route(problem: Problem, engine: str, workspace: int) -> Route:
    call = cudnn_graph.caller(problem.op, graph(problem), engine, workspace, buffers(problem))

    def run(*operands: Array) -> list[Array]:
        (products,) = call(operands)
        return [shifted_sum(problem, products)]

    return Route("cudnn", run, engine, workspace)
