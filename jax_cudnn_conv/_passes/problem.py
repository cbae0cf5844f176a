"""A convolution pass with its sizes: what a plan is made for."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from .._base.options import Options
from .base import Result, accumulator_type
from .conv import ROLES, ConvPass
from .geometry import Geometry, Shape


@dataclasses.dataclass(frozen=True)
class Problem:
    """Channels are those of x and y, whichever the pass."""

    pass_: ConvPass
    batch: int
    channels_in: int
    channels_out: int
    dtype: np.dtype

    @classmethod
    def of(cls, pass_: ConvPass, a: Any, b: Any) -> "Problem":
        shapes = dict(zip(ROLES[pass_.op], (a.shape, b.shape, pass_.results(a, b)[0].shape)))
        return cls(pass_, a.shape[0], shapes["x"][-1], shapes["y"][-1], np.dtype(a.dtype))

    @property
    def op(self) -> str:
        return self.pass_.op

    @property
    def geometry(self) -> Geometry:
        return self.pass_.geometry

    @property
    def options(self) -> Options:
        return self.pass_.options

    @property
    def exact(self) -> bool:
        """Whether TF32, and transforms that round more than a plain sum does, are ruled out."""
        return self.dtype.itemsize > 2 and self.pass_.precision == lax.Precision.HIGHEST

    @property
    def aligned_channels(self) -> int:
        """Tensor cores need channels in multiples of 16 bytes."""
        return 16 // self.dtype.itemsize

    @property
    def group_channels(self) -> tuple[int, int]:
        return self.channels_in // self.geometry.groups, self.channels_out // self.geometry.groups

    @property
    def flops(self) -> int:
        return 2 * self.size("y") * self.geometry.taps * self.group_channels[0]

    def shape(self, role: str) -> Shape:
        if role == "w":
            return (*self.geometry.kernel_size, self.group_channels[0], self.channels_out)
        if role == "x":
            return (self.batch, *self.geometry.input_size, self.channels_in)
        return (self.batch, *self.geometry.output_size, self.channels_out)

    def size(self, role: str) -> int:
        return math.prod(self.shape(role))

    def pixels(self, role: str) -> int:
        """Of x or y, over the whole batch."""
        return math.prod(self.shape(role)[:-1])

    def bytes(self, roles: str = "xwy") -> int:
        return sum(map(self.size, roles)) * self.dtype.itemsize

    @functools.cached_property
    def operands(self) -> list[jax.ShapeDtypeStruct]:
        a, b, out = (jax.ShapeDtypeStruct(self.shape(role), self.dtype) for role in ROLES[self.op])
        epilogue, wide = self.pass_.epilogue, accumulator_type(self.dtype)
        optional = {
            "scale": jax.ShapeDtypeStruct(out.shape[-1:], wide),
            "bias": jax.ShapeDtypeStruct(out.shape[-1:], wide if epilogue.wide_bias else self.dtype),
            "residual": out,
        }
        return [a, b, *(optional[name] for name in epilogue.operands())]

    @property
    def results(self) -> list[Result]:
        return self.pass_.results(*self.operands)

    def bare(self) -> "Problem":
        return dataclasses.replace(self, pass_=self.pass_.bare())

    def reshaped(
        self, geometry: Geometry, channels_in: int | None = None, channels_out: int | None = None
    ) -> "Problem":
        pass_ = dataclasses.replace(self.pass_, geometry=geometry)
        return Problem(
            pass_, self.batch, channels_in or self.channels_in, channels_out or self.channels_out, self.dtype
        )

    def __str__(self) -> str:
        geometry, epilogue = self.geometry, self.pass_.epilogue
        text = f"{self.op} {self.dtype} x{self.shape('x')} w{self.shape('w')}"
        text += f" strides{geometry.strides} padding{geometry.padding} dilation{geometry.dilation}"
        extras = {
            "scale": epilogue.scale,
            "wide_bias" if epilogue.wide_bias else "bias": epilogue.bias,
            "residual": epilogue.residual,
            f"{epilogue.activation.name}({epilogue.activation.alpha})": epilogue.activation,
            "moments": epilogue.moments,
            "wide": self.pass_.wide,
            "exact": self.exact,
            "isolated": self.pass_.isolated_groups,
        }
        return " ".join([text, *(name for name, present in extras.items() if present)])
