"""The rewrite that copies each output's window into channels, which leaves a matrix product.

It pays where a kernel is larger than the data: the product takes the kernel as it lies, and splits its
long sum among the cores, while a convolution needs it reordered and has too few outputs to fill a GPU.
"""

import dataclasses

from jax import Array

from .._passes.geometry import Axis, Geometry
from .._passes.problem import Problem
from .._passes.windows import readers, sources, sum_of_rows, take_rows
from .base import Rewrite


@dataclasses.dataclass(frozen=True)
class Unfold(Rewrite):
    name = "unfold"

    def inner(self, problem: Problem) -> Problem:
        geometry = Geometry.of([Axis(size) for size in problem.geometry.output_size])
        return problem.reshaped(geometry, problem.channels_in * problem.geometry.taps)

    def copies(self, problem: Problem) -> str:
        return "x"

    def map_x(self, problem: Problem, x: Array) -> Array:
        return take_rows(x, sources(problem.geometry), problem.channels_in).reshape(
            self.inner(problem).shape("x")
        )

    def map_w(self, problem: Problem, w: Array) -> Array:
        return w.reshape(self.inner(problem).shape("w"))

    def transposed(self, problem: Problem, role: str, value: Array) -> Array:
        """A gather for x as well. JAX's transpose would be a scatter, with atomic sums in the data's type."""
        if role != "x":
            return super().transposed(problem, role, value)
        return sum_of_rows(value, readers(problem.geometry), problem.channels_in).reshape(problem.shape("x"))
