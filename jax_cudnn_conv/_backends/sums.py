"""A 1x1 convolution from or onto a channel or two, as products and sums that XLA fuses into one kernel.

It is bound by memory, and tensor cores would need those channels padded first.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from jax import Array

from .._passes.base import accumulator_type
from .._passes.conv import ROLES
from .._passes.problem import Problem
from .protocol import Backend, Runner

_MOST_TERMS = 2


def is_thin_gradient(problem: Problem) -> bool:
    """Whether it is a dgrad whose sums are short enough to write out, so that it is elementwise work."""
    return problem.op == "dgrad" and problem.channels_out <= _MOST_TERMS


class Sums(Backend):
    name, route = "xla_sums", "xla"

    def applies(self, pass_: Any, operands: Sequence[Any]) -> bool:
        if pass_.name not in ROLES or pass_.epilogue:
            return False
        problem = Problem.of(pass_, *operands)
        return pass_.geometry.is_product and (min(problem.group_channels) == 1 or is_thin_gradient(problem))

    def configurations(self, pass_: Any, operands: Sequence[Any]) -> list[str]:
        return [""]

    def workspace(self, pass_: Any, operands: Sequence[Any], configuration: str, limit: int) -> int:
        return 0

    def runner(self, pass_: Any, operands: Sequence[Any], configuration: str, workspace: int) -> Runner:
        problem, (result,) = Problem.of(pass_, *operands), pass_.results(*operands)
        pixels, ins, outs = problem.pixels("x"), problem.channels_in, problem.channels_out
        # Each array lacks one of the three axes, along which it is a sum of the other two's products.
        shapes = {"x": (pixels, ins, 1), "w": (1, ins, outs), "y": (pixels, 1, outs)}
        sources, target = ROLES[pass_.op][:2], ROLES[pass_.op][2]

        def run(*arrays: Array) -> list[Array]:
            a, b = (
                v.reshape(shapes[role]).astype(accumulator_type(v.dtype)) for role, v in zip(sources, arrays)
            )
            if is_thin_gradient(problem):
                total = functools.reduce(operator.add, (a[..., i] * b[..., i] for i in range(outs)))
            else:
                total = (a * b).sum("wyx".index(target))
            return [total.reshape(result.shape).astype(result.dtype)]

        return run
