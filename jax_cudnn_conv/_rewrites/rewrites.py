"""Exact rewrites of a pass into one that hardware runs better.

A rewrite says conv(x, w) = Y(conv'(X(x), W(w))) for linear maps X, W and Y. Their transposes then give
dgrad and wgrad: the transpose of space-to-depth, for one, is depth-to-space.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._backends.cuda.tiling import ceil_div
from .._passes.conv import ROLES, pad_spatial
from .._passes.geometry import Axis, Geometry
from .._passes.problem import Problem

Runner = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Rewrite(abc.ABC):
    name: ClassVar[str]  # In the tuning cache.

    @abc.abstractmethod
    def inner(self, problem: Problem) -> Problem: ...

    def map_x(self, problem: Problem, x: Array) -> Array:
        return x

    def map_w(self, problem: Problem, w: Array) -> Array:
        return w

    def map_y(self, problem: Problem, inner_y: Array) -> Array:
        return inner_y

    def copies(self, problem: Problem) -> str:
        """The inner problem's arrays that are new memory rather than views."""
        inner = self.inner(problem)
        return "".join(role for role in "xwy" if inner.shape(role) != problem.shape(role))

    def mapped(self, problem: Problem, role: str, value: Array) -> Array:
        return {"x": self.map_x, "w": self.map_w, "y": self.map_y}[role](problem, value)

    def transposed(self, problem: Problem, role: str, value: Array) -> Array:
        source = jnp.zeros_like(value, shape=(self.inner(problem) if role == "y" else problem).shape(role))
        return jax.linear_transpose(functools.partial(self.mapped, problem, role), source)(value)[0]

    def run(self, problem: Problem, run_inner: Runner, *operands: Array) -> Sequence[Array]:
        sources, target = ROLES[problem.op][:2], ROLES[problem.op][2]
        inward = (
            (self.transposed if role == "y" else self.mapped)(problem, role, v)
            for role, v in zip(sources, operands)
        )
        (out,) = run_inner(*inward)
        return [(self.mapped if target == "y" else self.transposed)(problem, target, out)]

    def __str__(self) -> str:
        return self.name + "".join(str(value).replace(" ", "") for value in dataclasses.astuple(self))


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
class PadChannels(Rewrite):
    """Pads each group's channels with zeros, to what tensor cores need."""

    name = "pad_channels"

    def inner(self, problem: Problem) -> Problem:
        unit, groups = problem.aligned_channels, problem.geometry.groups
        return problem.reshaped(
            problem.geometry, *(ceil_div(n, unit) * unit * groups for n in problem.group_channels)
        )

    @staticmethod
    def _resized(array: Array, groups: int, channels: int) -> Array:
        grouped = array.reshape(*array.shape[:-1], groups, -1)
        widths = [(0, 0, 0)] * array.ndim + [(0, (channels - array.shape[-1]) // groups, 0)]
        return lax.collapse(lax.pad(grouped, jnp.zeros((), array.dtype), widths), -2)

    def map_x(self, problem: Problem, x: Array) -> Array:
        return self._resized(x, problem.geometry.groups, self.inner(problem).channels_in)

    def map_w(self, problem: Problem, w: Array) -> Array:
        inner = self.inner(problem)
        w = self._resized(w, problem.geometry.groups, inner.channels_out)
        return self._resized(w.swapaxes(-1, -2), 1, inner.group_channels[0]).swapaxes(-1, -2)

    def map_y(self, problem: Problem, inner_y: Array) -> Array:
        return self._resized(inner_y, problem.geometry.groups, problem.channels_out)


@dataclasses.dataclass(frozen=True)
class MergeGroups(Rewrite):
    """Makes one group of every `count`, with a block-diagonal kernel."""

    name = "merge_groups"
    count: int

    def inner(self, problem: Problem) -> Problem:
        return problem.reshaped(
            dataclasses.replace(problem.geometry, groups=problem.geometry.groups // self.count)
        )

    def map_w(self, problem: Problem, w: Array) -> Array:
        member = jnp.arange(problem.channels_out) // problem.group_channels[1] % self.count
        own = jnp.arange(self.count)[:, None, None] == member
        return jnp.where(own, w[..., None, :, :], 0).reshape(self.inner(problem).shape("w"))


@dataclasses.dataclass(frozen=True)
class RepeatChannels(Rewrite):
    """A depthwise convolution with a channel multiplier is a plain one of the repeated input."""

    name = "repeat_channels"

    def inner(self, problem: Problem) -> Problem:
        channels = problem.channels_out
        return problem.reshaped(dataclasses.replace(problem.geometry, groups=channels), channels)

    def map_x(self, problem: Problem, x: Array) -> Array:
        return lax.collapse(jnp.broadcast_to(x[..., None], (*x.shape, problem.group_channels[1])), -2)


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

    def run(self, problem: Problem, run_inner: Runner, *operands: Any) -> Sequence[Array]:
        dy, w, *addends = operands
        grouped = jnp.flip(w, range(w.ndim - 2)).reshape(*w.shape[:-1], problem.geometry.groups, -1)
        return run_inner(dy, lax.collapse(grouped.swapaxes(-1, -3), -2), *addends)
