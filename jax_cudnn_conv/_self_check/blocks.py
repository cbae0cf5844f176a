"""Blocks in plain JAX that reach each family of our kernels, run with and without the wrapper on a GPU."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_cudnn_conv as jcc

_ROUNDS, _STEPS = 3, 5
# Of a whole result or gradient, whose roundings add up over the layers. float32 is multiplied as TF32.
_TOLERANCES = {"float32": 0.01, "float16": 0.01, "bfloat16": 0.05}


def _conv(x: Array, kernel: Array) -> Array:
    space, groups = "DHW"[5 - x.ndim :], x.shape[-1] // kernel.shape[-2]
    numbers = f"N{space}C", f"{space}IO", f"N{space}C"
    return lax.conv_general_dilated(x, kernel, [1] * len(space), "SAME", None, None, numbers, groups)


def _normalised(x: Array) -> Array:
    axes, wide = tuple(range(x.ndim - 1)), x.astype(np.float32)
    deviation = wide - wide.mean(axes)
    return jax.nn.silu((deviation * lax.rsqrt(jnp.square(deviation).mean(axes) + 1e-5)).astype(x.dtype))


def _layers(x: Array, *kernels: Array) -> Array:
    for kernel in kernels:
        x = _normalised(_conv(x, kernel))
    return x


def _pooled(x: Array, kernel: Array) -> Array:
    return lax.reduce_window(_conv(x, kernel), 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


class Report(NamedTuple):
    plain_ms: float
    wrapped_ms: float
    difference: float  # The largest among the result and the gradients.
    agrees: bool


@dataclasses.dataclass(frozen=True)
class Block:
    function: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]  # An image's, and then the kernels'.

    def operands(self, dtype: str) -> list[Array]:
        rng, (image, *kernels) = np.random.default_rng(0), self.shapes
        x = rng.standard_normal(image, np.float32)
        weights = [rng.standard_normal(shape, np.float32) / math.prod(shape[:-1]) ** 0.5 for shape in kernels]
        return [jnp.asarray(array.astype(jnp.dtype(dtype))) for array in (x, *weights)]

    def run(self, dtype: str) -> Report:
        operands = self.operands(dtype)
        plain, wrapped = (
            jax.jit(functools.partial(_with_gradients, f)) for f in (self.function, jcc.fuse(self.function))
        )
        pairs = zip(wrapped(*operands), plain(*operands), strict=True)
        difference = float(np.max([_difference(*pair) for pair in pairs]))
        plain_ms, wrapped_ms = (_milliseconds(step, operands) for step in (plain, wrapped))
        return Report(plain_ms, wrapped_ms, difference, difference <= _TOLERANCES[dtype])


def _with_gradients(function: Callable[..., Array], *operands: Array) -> list[Array]:
    y, pullback = jax.vjp(function, *operands)
    return [y, *pullback(jnp.sin(3 * y))]


def _difference(got: Array, expected: Array) -> float:
    ours, theirs = (np.asarray(array, np.float32) for array in (got, expected))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _milliseconds(step: Callable[..., Any], operands: Sequence[Array]) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(_STEPS):
            results = step(*operands)
        jax.block_until_ready(results)
        return 1e3 * (time.perf_counter() - start) / _STEPS

    return min(one_round() for _ in range(_ROUNDS))


BLOCKS = {
    "narrow 3x3, norm": Block(_layers, [(64, 64, 64, 32), *2 * [(3, 3, 32, 32)]]),
    "wide 3x3, norm": Block(_layers, [(16, 48, 48, 256), *2 * [(3, 3, 256, 256)]]),
    "1x1, depthwise, norm": Block(_layers, [(64, 56, 56, 24), (1, 1, 24, 144), (3, 3, 1, 144)]),
    "3x3, pool": Block(_pooled, [(128, 64, 64, 16), (3, 3, 16, 16)]),
}
