"""Rewrites of the spatial axes that leave each pixel's channels together."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from .._backends.protocol import Runner
from .._passes.conv import pad_spatial
from .._passes.geometry import Axis, Geometry
from .._passes.problem import Problem
from .base import Rewrite


@dataclasses.dataclass(frozen=True)
class ExplicitPadding(Rewrite):
    """Pads or crops x itself. cuDNN cannot crop, and few engines take padding wider than the kernel."""

    name = "explicit_padding"

    def inner(self, problem: Problem) -> Problem:
        axes = [
            a._replace(size=a.size + a.before + a.after, before=0, after=0) for a in problem.geometry.axes
        ]
        return problem.reshaped(Geometry.of(axes, problem.geometry.groups))

    def map_x(self, problem: Problem, x: Array) -> Array:
        return pad_spatial(x, problem.geometry.padding)


@dataclasses.dataclass(frozen=True)
class AsFprop(Rewrite):
    """Without strides, dgrad is fprop with the kernel flipped, which has more engines and epilogues."""

    name = "as_fprop"

    def inner(self, problem: Problem) -> Problem:
        axes = [
            Axis(a.output, a.kernel, 1, a.extent - 1 - a.before, a.extent - 1 - a.after, a.dilation)
            for a in problem.geometry.axes
        ]
        swapped = problem.reshaped(
            Geometry.of(axes, problem.geometry.groups), problem.channels_out, problem.channels_in
        )
        return dataclasses.replace(swapped, pass_=dataclasses.replace(swapped.pass_, op="fprop"))

    def copies(self, problem: Problem) -> str:
        return "w"

    def run(self, problem: Problem, run_inner: Runner, *operands: Array) -> list[Array]:
        dy, w, *others = operands
        grouped = jnp.flip(w, range(w.ndim - 2)).reshape(*w.shape[:-1], problem.geometry.groups, -1)
        return run_inner(dy, lax.collapse(grouped.swapaxes(-1, -3), -2), *others)
