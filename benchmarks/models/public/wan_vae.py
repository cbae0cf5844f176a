"""MaxDiffusion's Wan video decoder in NNX, onto 12 x 128 x 128, without attention or the cache of frames."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import values

LATENT_CHANNELS = 16


class CausalConv(nnx.Module):
    def __init__(self, cin: int, cout: int, window: tuple[int, int, int], **settings: Any) -> None:
        frames, height, width = window
        self.padding = ((0, 0), (frames - 1, 0), (height // 2,) * 2, (width // 2,) * 2, (0, 0))
        self.conv = nnx.Conv(cin, cout, window, padding="VALID", **settings)

    def __call__(self, x: Array) -> Array:
        return self.conv(jnp.pad(x, self.padding) if np.any(self.padding) else x)


class LengthNormSilu(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.gamma = nnx.Param(jnp.ones(channels))

    def __call__(self, x: Array) -> Array:
        length = jnp.maximum(jnp.linalg.norm(x, ord=2, axis=-1, keepdims=True), 1e-6)
        return jax.nn.silu(x / length * math.sqrt(x.shape[-1]) * self.gamma[...])


class ResidualBlock(nnx.Module):
    def __init__(self, cin: int, cout: int, **settings: Any) -> None:
        self.body = nnx.Sequential(
            LengthNormSilu(cin),
            CausalConv(cin, cout, (3, 3, 3), **settings),
            LengthNormSilu(cout),
            CausalConv(cout, cout, (3, 3, 3), **settings),
        )
        self.skip = nnx.data(CausalConv(cin, cout, (1, 1, 1), **settings) if cin != cout else None)

    def __call__(self, x: Array) -> Array:
        return self.body(x) + (x if self.skip is None else self.skip(x))


class Upsample(nnx.Module):
    """Doubles the sides, and the frames too if `in_time`. It halves the channels."""

    def __init__(self, channels: int, in_time: bool, **settings: Any) -> None:
        self.time = nnx.data(CausalConv(channels, 2 * channels, (3, 1, 1), **settings) if in_time else None)
        self.space = nnx.Conv(channels, channels // 2, (3, 3), **settings)

    def __call__(self, x: Array) -> Array:
        batch, frames, height, width, channels = x.shape
        if self.time is not None:
            pairs = self.time(x).reshape(batch, frames, height, width, 2, channels)
            x = jnp.stack([pairs[..., 0, :], pairs[..., 1, :]], 2)
        x = x.reshape(-1, height, width, channels)
        doubled = (len(x), 2 * height, 2 * width, channels)
        x = jax.image.resize(x.astype(jnp.float32), doubled, "nearest").astype(x.dtype)
        return self.space(x).reshape(batch, -1, 2 * height, 2 * width, channels // 2)


def _decoder(base: int, blocks: int, dtype: DTypeLike) -> nnx.Sequential:
    settings, channels = {"dtype": dtype, "rngs": nnx.Rngs(0)}, 4 * base
    layers: list[Any] = [CausalConv(LATENT_CHANNELS, channels, (3, 3, 3), **settings)]
    for level, multiple in enumerate((4, 4, 2, 1)):
        for _ in range(blocks):
            layers.append(ResidualBlock(channels, multiple * base, **settings))
            channels = multiple * base
        if level < 3:
            layers.append(Upsample(channels, in_time=level < 2, **settings))
            channels //= 2
    return nnx.Sequential(*layers, LengthNormSilu(channels), CausalConv(channels, 3, (3, 3, 3), **settings))


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    base, blocks, size = (4, 1, (1, 2, 2)) if tiny else (96, 2, (3, 16, 16))
    graph, shapes = nnx.split(nnx.eval_shape(lambda: _decoder(base, blocks, dtype)))
    graph, parameters = nnx.split(wrap(nnx.merge(graph, values.fill(shapes))))

    def apply(parameters: Any, state: Any, x: Array) -> tuple[Array, Any]:
        return nnx.merge(graph, parameters)(x), state

    return Trainable(parameters, {}, apply), values.normal((1, *size, LATENT_CHANNELS))
