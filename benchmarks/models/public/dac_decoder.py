"""DAC-JAX's 44 kHz decoder on clips of 0.38 s, in Linen.

It has Snake, weight norm, and dilated and transposed 1D convolutions.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import linen, values


class Snake(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        alpha = self.param("alpha", nn.initializers.ones, (1, 1, x.shape[-1])).astype(x.dtype)
        return x + jnp.square(jnp.sin(alpha * x)) * jnp.reciprocal(alpha + 1e-9)


def _conv(x: Array, features: int, k: int, dtype: DTypeLike, rate: int = 1) -> Array:
    return nn.WeightNorm(nn.Conv(features, (k,), kernel_dilation=rate, padding=k // 2 * rate, dtype=dtype))(x)


def _block(x: Array, stride: int, dtype: DTypeLike) -> Array:
    width = x.shape[-1] // 2
    upsample = nn.ConvTranspose(width, (2 * stride,), (stride,), transpose_kernel=True, dtype=dtype)
    x = nn.WeightNorm(upsample)(Snake()(x))
    for rate in 1, 3, 9:
        y = _conv(Snake()(x), width, 7, dtype, rate)
        x = x + _conv(Snake()(y), width, 1, dtype)
    return x


class Decoder(nn.Module):
    width: int
    strides: tuple[int, ...]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, latents: Array) -> Array:
        x = _conv(latents, self.width, 7, self.dtype)
        for stride in self.strides:
            x = _block(x, stride, self.dtype)
        return jnp.tanh(_conv(Snake()(x), 1, 7, self.dtype)).transpose(0, 2, 1)


def _halve_scale(path: Any, parameter: np.ndarray) -> np.ndarray:
    """With scales near one, the last tanh saturates."""
    return 0.5 * parameter if "scale" in jax.tree_util.keystr(path) else parameter


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    width, strides = (16, (4, 2)) if tiny else (1536, (8, 8, 4, 2))
    latents = values.normal((2, 8, 8) if tiny else (12, 33, 1024))
    model = linen.trainable(Decoder(width, strides, dtype), wrap, latents)
    return model._replace(parameters=jax.tree.map_with_path(_halve_scale, model.parameters)), latents
