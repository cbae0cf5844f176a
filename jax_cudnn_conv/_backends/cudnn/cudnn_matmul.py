"""A 1x1 convolution as cuDNN's matrix product, which takes the kernel as it lies and can give float32."""

import jax
from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.problem import Problem
from .. import native
from ..cuda.tiling import ceil_div
from ..protocol import Route
from . import cudnn_graph, errata
from .cudnn_graph import GraphWriter

_TILE = 128
_TILES_TO_FILL_A_GPU = 128
_LEAST_CHUNK = 256


def applies(problem: Problem) -> bool:
    geometry = problem.geometry
    if problem.exact:  # Nothing in a matmul graph asks for float32 rather than TF32.
        return False
    return geometry.is_pointwise and max(geometry.strides) == 1 and not problem.pass_.epilogue


def _chunks(problem: Problem) -> int:
    """Into how many products wgrad's long sum is cut. For a float32 result cuDNN leaves most cores idle."""
    if not problem.pass_.wide:
        return 1
    tiles = ceil_div(problem.channels_in, _TILE) * ceil_div(problem.channels_out, _TILE)
    most = max(1, min(_TILES_TO_FILL_A_GPU // tiles, problem.pixels("x") // _LEAST_CHUNK))
    return next(chunks for chunks in range(most, 0, -1) if problem.pixels("x") % chunks == 0)


def graph(problem: Problem) -> str:
    if not applies(problem):
        raise UnsupportedError("only a bare 1x1 convolution, short of the highest precision, is a product")
    chunks = _chunks(problem)
    rows, ins, outs = problem.pixels("x") // chunks, problem.channels_in, problem.channels_out
    x, w, y = ((chunks, *matrix) for matrix in ((rows, ins), (ins, outs), (rows, outs)))
    a, b, out = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}[problem.op]
    writer = GraphWriter(problem.dtype, *errata.ruled_out(problem, native.gpu()))
    # A matrix that is not in order is read transposed.
    left = writer.input(a, problem.dtype, in_order=problem.op != "wgrad")
    right = writer.input(b, problem.dtype, in_order=problem.op != "dgrad")
    writer.node("matmul", [left, right], [], writer.buffer(out, problem.results[0].dtype, in_order=True))
    return str(writer)


def buffers(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    """What the graph writes."""
    result = problem.results[0]
    return [jax.ShapeDtypeStruct((_chunks(problem), *result.shape), result.dtype)]


def route(problem: Problem, engine: str, workspace: int) -> Route:
    call = cudnn_graph.caller(problem.op, graph(problem), engine, workspace, buffers(problem))

    def run(*operands: Array) -> list[Array]:
        (out,) = call(operands)
        return [out.sum(0) if len(out) > 1 else out[0]]

    return Route("cudnn", run, engine, workspace)
