"""danijar/dreamerv3's encoder and decoder at size50m, as a plain function.

It has 5x5 convolutions and RMS norm, pools by a reshape and upsamples by `repeat`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import plain, values
from benchmarks.models.public.plain import Store


def _conv(store: Store, x: Array, features: int) -> Array:
    return plain.convolve(store, x, features, 5) + store.parameter("bias", features).astype(x.dtype)


def _norm_silu(store: Store, x: Array) -> Array:
    dtype, x = x.dtype, x.astype(jnp.float32)
    gain = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-4) * store.parameter("scale", x.shape[-1])
    return jax.nn.silu((x * gain).astype(dtype))


def _max_pool(x: Array) -> Array:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


def _upsample(x: Array) -> Array:
    return x.repeat(2, -2).repeat(2, -3)


def _network(store: Store, images: Array, depth: int, dtype: DTypeLike) -> Array:
    widths = [depth * multiple for multiple in (2, 3, 4, 4)]
    x = images.astype(dtype) / 255 - 0.5
    for width in widths:
        x = _norm_silu(store, _max_pool(_conv(store, x, width)))
    for width in widths[-2::-1]:
        x = _norm_silu(store, _conv(store, _upsample(x), width))
    return jax.nn.sigmoid(_conv(store, _upsample(x), 3))


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    batch, side, depth = (2, 16, 4) if tiny else (1024, 64, 32)
    images = values.pixels((batch, side, side, 3))
    return plain.trainable(partial(_network, depth=depth, dtype=dtype), wrap, images), images
