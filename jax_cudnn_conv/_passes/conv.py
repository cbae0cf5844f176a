"""The three passes of a convolution. Data is (N, *spatial, C) and kernels are (*K, C_in / groups, C_out)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .activations import IDENTITY, Activation
from .base import Pass, Result, accumulator_type
from .geometry import Geometry
from .norm import moments

# Each pass takes two of input x, kernel w and output y (or their gradients) and gives the third.
ROLES = {"fprop": "xwy", "dgrad": "ywx", "wgrad": "xyw"}


def pad_spatial(data: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    return lax.pad(data, jnp.zeros((), data.dtype), [(0, 0, 0), *((*pair, 0) for pair in pairs), (0, 0, 0)])


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What follows fprop or dgrad. The bias and the residual are more operands."""

    bias: bool = False
    residual: bool = False
    activation: Activation = IDENTITY
    moments: bool = False  # A second result: the first one's count, mean and variance.
    wide_bias: bool = False  # float32 beside half types. cuDNN's precompiled engines do not take that.

    @classmethod
    def of(cls, dtype: Any, bias: Array | None, residual: Array | None, activation: Activation) -> "Epilogue":
        return cls(
            bias is not None,
            residual is not None,
            activation,
            wide_bias=bias is not None and bias.dtype != dtype,
        )

    def __bool__(self) -> bool:
        return self.bias or self.residual or bool(self.activation) or self.moments

    def pointwise(self, out: Array, addends: Sequence[Array], dtype: Any) -> Array:
        if addends or self.activation:
            out = self.activation(sum(addends, out.astype(accumulator_type(dtype))))
        return out.astype(dtype)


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

    def data_operands(self) -> Sequence[bool]:
        return [True, self.op == "wgrad"] + [False] * self.epilogue.bias + [True] * self.epilogue.residual

    def results(self, *operands: Any) -> list[Result]:
        a, b = operands[:2]
        geometry, accumulator = self.geometry, accumulator_type(a.dtype)
        dtype = accumulator if self.wide else np.dtype(a.dtype)
        if self.op == "wgrad":
            return [
                Result((*geometry.kernel_size, a.shape[-1] // geometry.groups, b.shape[-1]), dtype, "sum")
            ]
        if self.op == "fprop":
            shape = (a.shape[0], *geometry.output_size, b.shape[-1])
        else:
            shape = (a.shape[0], *geometry.input_size, b.shape[-2] * geometry.groups)
        return [Result(shape, dtype)] + [
            Result((3, shape[-1]), accumulator, "moments")
        ] * self.epilogue.moments

    def stacked(self, size: int) -> "ConvPass":
        geometry = dataclasses.replace(self.geometry, groups=self.geometry.groups * size)
        return dataclasses.replace(self, geometry=geometry, isolated_groups=True)

    def twin(self, *operands: Array, widen: bool = False) -> list[Array]:
        """`widen` is for CPUs, which would otherwise accumulate half types in half precision."""
        a, b, *addends = operands
        result = self.results(a, b)[0]
        if widen or self.wide:
            a, b = (v.astype(accumulator_type(v.dtype)) for v in (a, b))
        if 0 in (*a.shape, *b.shape, *result.shape):
            out = jnp.zeros_like(a, shape=result.shape)
        elif widen and self.op == "wgrad" and self.geometry.groups > 1:
            out = self._wgrad_by_group(a, b)
        else:
            out = self._convolve(a, b, result)
        out = self.epilogue.pointwise(out, addends, result.dtype)
        return [out, moments(out)] if self.epilogue.moments else [out]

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
