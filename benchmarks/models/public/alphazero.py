"""pgx's AlphaZero example on 9x9 Go: a pre-activation tower in Haiku's formulas, as a plain function."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import plain, values
from benchmarks.models.public.plain import Store

MOVES = 9 * 9 + 1


def _conv(store: Store, x: Array, features: int, k: int) -> Array:
    y = plain.convolve(store, x, features, k)
    return y + jnp.broadcast_to(store.parameter("bias", features).astype(x.dtype), y.shape)


def _norm_relu(store: Store, x: Array) -> Array:
    mean = jnp.mean(x, (0, 1, 2), keepdims=True, dtype=jnp.float32)
    variance = jnp.mean(jnp.square(x.astype(jnp.float32)), (0, 1, 2), keepdims=True) - jnp.square(mean)
    store.update_average("mean", mean)
    store.update_average("var", variance)
    gain = store.parameter("scale", *mean.shape) * lax.rsqrt(variance + 1e-5)
    y = (x - mean) * gain + store.parameter("bias", *mean.shape)
    return jax.nn.relu(y.astype(x.dtype))


def _linear(store: Store, x: Array, features: int) -> Array:
    x = x.reshape(len(x), -1)
    y = x @ store.parameter("kernel", x.shape[1], features).astype(x.dtype)
    return y + store.parameter("bias", features).astype(x.dtype)


def _network(store: Store, boards: Array, width: int, blocks: int, dtype: DTypeLike) -> Array:
    x = _conv(store, boards.astype(dtype), width, 3)
    for _ in range(blocks):
        y = _conv(store, _norm_relu(store, x), width, 3)
        x = _conv(store, _norm_relu(store, y), width, 3) + x
    x = _norm_relu(store, x)
    policy = _linear(store, _norm_relu(store, _conv(store, x, 2, 1)), MOVES)
    hidden = _linear(store, _norm_relu(store, _conv(store, x, 1, 1)), width)
    value = jnp.tanh(_linear(store, jax.nn.relu(hidden), 1))
    return jnp.concatenate([policy, value], 1)


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    batch, width, blocks = (4, 8, 1) if tiny else (4096, 128, 6)
    boards = values.pixels((batch, 9, 9, 17)) > 160
    return plain.trainable(partial(_network, width=width, blocks=blocks, dtype=dtype), wrap, boards), boards
