"""A 1x1 convolution as cuDNN's matrix product, which takes the kernel as it lies and can give float32."""

import jax
from jax import Array

from ..._passes.geometry import ceil_div
from ..._passes.problem import Problem
from .. import hardware
from ..protocol import Runner
from .conv import safe_writer
from .engines import ConvBackend
from .graph import AS_STORED, TRANSPOSED, Graph

_TILE = 128
_LEAST_CHUNK = 256


def is_product(problem: Problem) -> bool:
    if problem.exact:  # Nothing in a matmul graph asks for float32 rather than TF32.
        return False
    return problem.geometry.is_product and not problem.pass_.epilogue


def _chunks(problem: Problem) -> int:
    """Into how many products wgrad's long sum is cut. For a float32 result cuDNN leaves most SMs idle."""
    if not problem.pass_.wide:
        return 1
    tiles = ceil_div(problem.channels_in, _TILE) * ceil_div(problem.channels_out, _TILE)
    sms = 1 << hardware.target(problem.options).sms.bit_length() >> 1  # A power of two divides more images.
    most = max(1, min(sms // tiles, problem.pixels("x") // _LEAST_CHUNK))
    return next(chunks for chunks in range(most, 0, -1) if problem.pixels("x") % chunks == 0)


class Product(ConvBackend):
    name = "cudnn_matmul"

    def suits(self, problem: Problem) -> bool:
        return is_product(problem)

    def graph(self, problem: Problem) -> Graph:
        chunks = _chunks(problem)
        rows, ins, outs = problem.pixels("x") // chunks, problem.channels_in, problem.channels_out
        x, w, y = ((chunks, *matrix) for matrix in ((rows, ins), (ins, outs), (rows, outs)))
        a, b, out = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}[problem.op]
        writer = safe_writer(problem)
        left = writer.input(a, problem.dtype, TRANSPOSED if problem.op == "wgrad" else AS_STORED)
        right = writer.input(b, problem.dtype, TRANSPOSED if problem.op == "dgrad" else AS_STORED)
        writer.node("matmul", [left, right], [], writer.buffer(out, problem.results[0].dtype, AS_STORED))
        return writer.graph()

    def buffers(self, problem: Problem) -> list[jax.ShapeDtypeStruct]:
        result = problem.results[0]
        return [jax.ShapeDtypeStruct((_chunks(problem), *result.shape), result.dtype)]

    def run(self, problem: Problem, call: Runner, *operands: Array) -> list[Array]:
        (out,) = call(operands)
        return [out.sum(0) if len(out) > 1 else out[0]]
