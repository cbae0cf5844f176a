"""The three passes of a convolution. Data is (N, *spatial, C) and kernels are (*K, C_in / groups, C_out).

Beside data of a half type a kernel may be float32. The pass then rounds it first.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from .activations import IDENTITY, Activation
from .base import (
    CHANNELS,
    Axes,
    Dimensions,
    Pass,
    Result,
    RunPass,
    accumulator_type,
    is_zero,
    present,
    spread,
)
from .geometry import Geometry, Shape, ceil_div
from .norm import Statistics, sum_per_channel
from .shards import Shard, inputs_with_halos, outputs_with_halos

# Each pass takes two of input x, kernel w and output y (or their gradients) and gives the third.
ROLES = {"fprop": "xwy", "dgrad": "ywx", "wgrad": "xyw"}
_PASS_THAT_GIVES = {roles[2]: op for op, roles in ROLES.items()}
_AXES = {"x": Axes.IMAGE, "w": Axes.SHARED, "y": Axes.IMAGE}


def is_exact(precision: lax.Precision) -> bool:
    """Whether float32 must be multiplied with all its digits, and not with TF32's."""
    return precision == lax.Precision.HIGHEST or os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


def pad_spatial(data: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    return lax.pad(data, jnp.zeros((), data.dtype), [(0, 0, 0), *((*pair, 0) for pair in pairs), (0, 0, 0)])


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What follows fprop or dgrad, before any rounding: `activation(result * scale + bias + residual)`."""

    bias: bool = False
    residual: bool = False
    activation: Activation = IDENTITY
    moments: bool = False  # A second result: the first one's count, mean and variance.
    wide_bias: bool = False  # float32 beside half types. cuDNN's precompiled engines do not take that.
    scale: bool = False  # A factor for each channel, in the accumulator's type.
    per_sample: bool = False  # Of the moments, and of the activation's operands.

    @classmethod
    def of(
        cls,
        dtype: Any,
        bias: Array | None,
        residual: Array | None,
        activation: Activation,
        scale: Array | None = None,
    ) -> "Epilogue":
        wide_bias = bias is not None and bias.dtype != dtype
        return cls(bias is not None, residual is not None, activation, False, wide_bias, scale is not None)

    def __bool__(self) -> bool:
        return bool(self.operands() or self.activation or self.moments)

    def operands(self) -> dict[str, Axes]:
        """They follow the convolution's own two."""
        of_activation = Axes.PER_SAMPLE if self.per_sample else Axes.SHARED
        return present(
            scale=Axes.SHARED if self.scale else None,
            bias=Axes.SHARED if self.bias else None,
            residual=Axes.IMAGE if self.residual else None,
            operands=of_activation if self.activation.operand_count else None,
        )

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.operands(), operands, strict=True))

    def pointwise(self, out: Array, operands: Sequence[Array], dtype: Any) -> Array:
        if not (operands or self.activation):
            return out.astype(dtype)
        wide = accumulator_type(dtype)
        named, out = self.named([operand.astype(wide) for operand in operands]), out.astype(wide)
        if self.scale:
            out *= spread(named["scale"], out)
        if self.bias:
            out += spread(named["bias"], out)
        if self.residual:
            out += named["residual"]
        of_activation = (spread(row, out) for row in named.get("operands", ()))
        return self.activation(out, *of_activation).astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvPass(Pass):
    op: str
    geometry: Geometry
    precision: lax.Precision = lax.Precision.DEFAULT
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    wide: bool = False  # The result keeps the accumulator's type.
    # The groups are vmap's independent problems, so a NaN in one must not reach another.
    isolated_groups: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.op

    def bare(self, op: str | None = None) -> "ConvPass":
        """This pass, or a sibling, without an epilogue."""
        return dataclasses.replace(self, op=op or self.op, epilogue=Epilogue(), wide=self.wide and not op)

    @property
    def adding_dgrad(self) -> "ConvPass":
        """The sibling that adds a further gradient of x to this fprop's."""
        return dataclasses.replace(self.bare("dgrad"), epilogue=Epilogue(residual=True))

    def operands(self) -> dict[str, Axes]:
        return {role: _AXES[role] for role in ROLES[self.op][:2]} | self.epilogue.operands()

    def results(self, *operands: Any) -> list[Result]:
        a, b = operands[:2]
        geometry, accumulator = self.geometry, accumulator_type(a.dtype)
        dtype = accumulator if self.wide else np.dtype(a.dtype)
        if self.op == "wgrad":
            shape = (*geometry.kernel_size, a.shape[-1] // geometry.groups, b.shape[-1])
            return [Result("w", shape, dtype, Axes.SHARED, "sum")]
        if self.op == "fprop":
            out = Result("y", (a.shape[0], *geometry.output_size, b.shape[-1]), dtype)
        else:
            out = Result("x", (a.shape[0], *geometry.input_size, b.shape[-2] * geometry.groups), dtype)
        if not self.epilogue.moments:
            return [out]
        return [out, *self.statistics.results(out)]

    @property
    def statistics(self) -> Statistics:
        """The pass that gives the epilogue's moments by itself."""
        return Statistics(per_sample=self.epilogue.per_sample, options=self.options)

    def side_by_side(self, members: int) -> "ConvPass":
        geometry = dataclasses.replace(self.geometry, groups=self.geometry.groups * members)
        return dataclasses.replace(self, geometry=geometry, isolated_groups=True)

    def dimensions(self, name: str, axes: Axes, shape: Shape) -> Dimensions:
        if self.geometry.groups > 1:  # Devices take whole groups.
            return axes.dimensions(shape, CHANNELS)
        if name == "w":
            return (*[None] * self.geometry.rank, "x_channels", "y_channels")
        role = name if name in _AXES else ROLES[self.op][2]  # The epilogue has the result's channels.
        return axes.dimensions(shape, f"{role}_channels")

    def may_split(self, dimension: str, sizes: set[int], parts: int) -> bool:
        groups = self.geometry.groups
        return dimension != CHANNELS or groups % parts == 0 or sizes == {groups}

    def with_groups_of(self, image: Shard) -> "ConvPass":
        groups = ceil_div(self.geometry.groups, image.cuts[-1].parts)
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, groups=groups))

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        a, b, *others = operands
        whole = self.results(a, b)[0]
        summed = a.cuts[-1].names if self.geometry.groups == 1 and self.op != "wgrad" else ()
        if summed:  # Each device has the terms of some channels only, so the epilogue must wait.
            total = lax.psum(self.bare()._with_halos(run, a, b)[0], summed)
            out = self.epilogue.pointwise(total, [shard.data for shard in others], whole.dtype)
        elif self.epilogue.moments and not self._divides_evenly(a, whole):
            per_sample = self.epilogue.per_sample and self.epilogue.activation.operand_count > 0
            without_moments = dataclasses.replace(self.epilogue, moments=False, per_sample=per_sample)
            (out,) = dataclasses.replace(self, epilogue=without_moments)._with_halos(run, *operands)
        else:
            return self._with_halos(run, *operands)
        if not self.epilogue.moments:
            return [out]
        return [out, *self.statistics.on_shards(run, Shard(out, whole.shape, a.cuts))]

    def _divides_evenly(self, a: Shard, whole: Result) -> bool:
        """Whether each device computes only pixels of the result, and no excess."""
        steps = self.geometry.strides if self.op == "dgrad" else (1,) * self.geometry.rank
        sizes = zip(whole.shape, a.cuts, (1, *steps))
        return all(cut.parts == 1 or size % (cut.parts * step) == 0 for size, cut, step in sizes)

    def _with_halos(self, run: RunPass, a: Shard, b: Shard, *others: Shard) -> list[Array]:
        own, a, b = self.with_groups_of(a), a.cleared(), b.cleared()
        if self.op != "dgrad":
            geometry, x = inputs_with_halos(own.geometry, a)
            return run(dataclasses.replace(own, geometry=geometry), x, b.data, *(v.data for v in others))
        geometry, y = outputs_with_halos(own.geometry, a)
        of_epilogue = (
            shard.in_parts_of(geometry.input_size) if name == "residual" else shard.data
            for name, shard in self.epilogue.named(others).items()
        )
        x, *found = run(dataclasses.replace(own, geometry=geometry), y, b.data, *of_epilogue)
        return [a.image(x, self.geometry.input_size), *found]

    def operand_gradient(self, run: RunPass, index: int, other: Array, cotangent: Array) -> Array:
        """The gradient of the first or the second operand, from the other one and the result's gradient."""
        roles = ROLES[self.op]
        narrower = min(other.dtype, cotangent.dtype, key=lambda dtype: dtype.itemsize)
        known = {roles[1 - index]: other, roles[2]: cotangent.astype(narrower)}
        op = _PASS_THAT_GIVES[roles[index]]
        return run(self.bare(op), *(known[role] for role in ROLES[op][:2]))[0]

    def input_gradient(self, run: RunPass, kernel: Array, cotangent: Array, of_skip: Array | None) -> Array:
        """The first operand's. An fprop's can add the gradient of a skip connection in the same pass."""
        if of_skip is None:
            return self.operand_gradient(run, 0, kernel, cotangent)
        return run(self.adding_dgrad, cotangent, kernel, of_skip)[0]

    def operand_gradients(
        self, run: RunPass, x: Array, kernel: Array, cotangent: Array, of_skip: Array | None = None
    ) -> tuple[Array, Array]:
        dx = self.input_gradient(run, kernel, cotangent, of_skip)
        return dx, self.operand_gradient(run, 1, x, cotangent).astype(kernel.dtype)

    def tangents(
        self, run: RunPass, results: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any]
    ) -> list[Array]:
        """The passes are bilinear and transpose into each other, so every order of derivative is native."""
        out, activation = results[0], self.epilogue.activation
        if activation.operand_count:
            return super().tangents(run, results, primals, tangents)
        tangent = self._tangent_before_activation(run, out, primals, tangents)
        if activation.output_gives_slope:
            tangent = activation.gradient_from_output(out, tangent)
        else:
            linear = dataclasses.replace(self.epilogue, activation=IDENTITY)
            before = run(dataclasses.replace(self, epilogue=linear), *primals)[0]
            tangent = activation.gradient(before, tangent)
        of_moments = self.statistics.tangents(run, results[1:], [out], [tangent]) if results[1:] else []
        return [tangent, *of_moments]

    def _tangent_before_activation(
        self, run: RunPass, out: Array, primals: Sequence[Array], tangents: Sequence[Any]
    ) -> Array:
        (a, b, *others), (da, db, *of_others) = primals, tangents
        # With an epilogue the sum is wide, so that the bias's gradient is too.
        dtype = accumulator_type(out.dtype) if others else out.dtype
        pairs = [pair for pair in ((da, b), (a, db)) if not any(map(is_zero, pair))]
        terms = [run(self.bare(), *pair)[0].astype(dtype) for pair in pairs]
        if self.epilogue.scale:
            terms = [term * spread(self.epilogue.named(others)["scale"], out) for term in terms]
        for name, tangent in self.epilogue.named(of_others).items():
            if is_zero(tangent):
                continue
            term = tangent.astype(dtype) if name == "residual" else spread(tangent.astype(dtype), out)
            terms.append(term * run(self.bare(), a, b)[0].astype(dtype) if name == "scale" else term)
        total = sum(terms[1:], terms[0])
        if total.shape != out.shape:
            total += jnp.zeros_like(out, dtype)
        return total.astype(out.dtype)

    def cotangents(self, run: RunPass, of_results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        (cotangent, *moments), (a, b, *others) = of_results, operands
        if moments or self.epilogue.activation:
            return super().cotangents(run, of_results, operands)
        if is_zero(cotangent):
            return [None] * len(operands)
        named, wide = self.epilogue.named(others), cotangent.astype(accumulator_type(cotangent.dtype))

        def of_product() -> Array:
            return (
                (wide * spread(named["scale"], wide)).astype(cotangent.dtype)
                if self.epilogue.scale
                else cotangent
            )

        first, second, *_ = self.operands()
        gradients: dict[str, Callable[[], Array]] = {
            first: lambda: self.operand_gradient(run, 0, b, of_product()),
            second: lambda: self.operand_gradient(run, 1, a, of_product()),
            "scale": lambda: sum_per_channel(wide * run(self.bare(), a, b)[0].astype(wide.dtype)),
            "bias": lambda: sum_per_channel(wide),
            "residual": lambda: cotangent,
        }
        return [
            gradients[name]().astype(operand.aval.dtype) if ad.is_undefined_primal(operand) else None
            for name, operand in self.named(operands).items()
        ]

    def twin(self, *operands: Array) -> list[Array]:
        return self._twin(operands, on_cpu=False)

    def cpu_twin(self, *operands: Array) -> list[Array]:
        if not (self.wide and self.op == "wgrad"):
            return self._twin(operands, on_cpu=True)
        # A CPU adds a long sum's terms one by one, which loses the digits that a wide result is asked for.
        with jax.enable_x64():
            (dw,) = self._twin([operand.astype(np.float64) for operand in operands], on_cpu=True)
            return [dw.astype(self.results(*operands)[0].dtype)]

    def _twin(self, operands: Sequence[Array], on_cpu: bool) -> list[Array]:
        a, b, *others = operands
        result, b = self.results(a, b)[0], b.astype(a.dtype)
        if on_cpu or self.wide:  # A CPU would accumulate half types in half precision.
            a, b = (v.astype(accumulator_type(v.dtype)) for v in (a, b))
        if 0 in (*a.shape, *b.shape, *result.shape):
            out = jnp.zeros_like(a, shape=result.shape)
        elif on_cpu and self.op == "wgrad" and self.geometry.groups > 1:
            out = self._wgrad_by_group(a, b)
        else:
            out = self._convolve(a, b, result)
        out = self.epilogue.pointwise(out, others, result.dtype)
        return [out, *self.statistics.twin(out)] if self.epilogue.moments else [out]

    def _wgrad_by_group(self, x: Array, dy: Array) -> Array:
        """On a CPU, lax's own grouped filter gradient takes time quadratic in the number of groups."""
        one = dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, groups=1))
        split = (v.reshape(*v.shape[:-1], self.geometry.groups, -1) for v in (x, dy))
        by_group = jax.vmap(lambda x, dy: one._convolve(x, dy, one.results(x, dy)[0]), -2, -2)
        return lax.collapse(by_group(*split), -2)

    def _convolve(self, a: Array, b: Array, result: Result) -> Array:
        geometry = self.geometry
        spatial = "DHW"[-geometry.rank :]
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=geometry.strides,
            rhs_dilation=geometry.dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=geometry.groups,
            precision=self.precision,
        )

        def forward(x: Array, w: Array) -> Array:
            if all(0 <= pad < axis.extent for axis in geometry.axes for pad in (axis.before, axis.after)):
                return convolve(x, w, padding=geometry.padding)
            # XLA's CPU convolution reads out of bounds when it crops, as the gradient of wider padding does.
            return convolve(pad_spatial(x, geometry.padding), w, padding="VALID")

        if self.op == "fprop":
            return forward(a, b)
        like = jnp.zeros_like(a, shape=result.shape)
        if self.op == "dgrad":
            return jax.linear_transpose(lambda x: forward(x, b), like)(a)[0]
        return jax.linear_transpose(lambda w: forward(a, w), like)(b)[0]
