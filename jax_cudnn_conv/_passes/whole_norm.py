"""Batch norm as cuDNN cuts it up. Training needs the whole batch at once, so it has no batch to split."""

import dataclasses
import math
from typing import Any

from jax import Array, lax

from .activations import IDENTITY, Activation
from .base import Axes, Result, spread
from .norm import PerChannelPass, moments, sum_per_channel


def _shared(*names: str) -> dict[str, Axes]:
    return dict.fromkeys(names, Axes.SHARED)


def _like(**arrays: Any) -> list[Result]:
    return [Result(name, array.shape, array.dtype, Axes.SHARED) for name, array in arrays.items()]


def _normalised(x: Array, mean: Array, gain: Array) -> Array:
    return (x.astype(mean.dtype) - spread(mean, x)) * spread(gain, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeForward(PerChannelPass):
    """Normalises by the batch's statistics, and gives the mean and the inverse of the deviation."""

    name = "norm_forward"
    eps: float
    activation: Activation = IDENTITY
    residual: bool = False

    def operands(self) -> dict[str, Axes]:
        return _shared("x", "scale", "bias") | (_shared("residual") if self.residual else {})

    def results(self, *operands: Any) -> list[Result]:
        x, scale = operands[:2]
        return _like(y=x, mean=scale, inverse=scale)

    def twin(self, *operands: Array) -> list[Array]:
        x, scale, bias, *residual = operands
        _, mean, var = moments(x)
        inverse = lax.rsqrt(var + self.eps)
        y = _normalised(x, mean, inverse * scale) + spread(bias, x)
        if residual:
            y += residual[0].astype(y.dtype)
        return [self.activation(y).astype(x.dtype), mean, inverse]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeInference(PerChannelPass):
    """Normalises by given statistics."""

    name = "norm_inference"

    def operands(self) -> dict[str, Axes]:
        return {"x": Axes.IMAGE} | _shared("mean", "inverse", "scale", "bias")

    def results(self, *operands: Any) -> list[Result]:
        return [Result("y", operands[0].shape, operands[0].dtype)]

    def twin(self, *operands: Array) -> list[Array]:
        x, mean, inverse, scale, bias = operands
        return [(_normalised(x, mean, inverse * scale) + spread(bias, x)).astype(x.dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WholeBackward(PerChannelPass):
    """The gradients of `WholeForward` without an activation."""

    name = "norm_backward"

    def operands(self) -> dict[str, Axes]:
        return _shared("dy", "x", "scale", "mean", "inverse")

    def results(self, *operands: Any) -> list[Result]:
        x, scale = operands[1:3]
        return _like(dx=x, dscale=scale, dbias=scale)

    def twin(self, *operands: Array) -> list[Array]:
        dy, x, scale, mean, inverse = operands
        g, normalised = dy.astype(mean.dtype), _normalised(x, mean, inverse)
        dscale, dbias = sum_per_channel(g * normalised), sum_per_channel(g)
        correction = (spread(dbias, x) + normalised * spread(dscale, x)) / max(1, math.prod(x.shape[:-1]))
        return [((g - correction) * spread(scale * inverse, x)).astype(x.dtype), dscale, dbias]
