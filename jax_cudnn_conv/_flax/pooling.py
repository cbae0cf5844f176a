"""Flax's pooling functions, with Flax's arguments. Linen and NNX share them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import pooling as stock

from .._api import pool
from .._api.arguments import PaddingLike
from .._passes.base import FLOAT_TYPES
from .convolution import merge_batch, split_batch


def _pool(
    name: str, inputs: jax.Array, window: Sequence[int], strides: Any, padding: Any, **extras: Any
) -> jax.Array:
    theirs: Callable[..., jax.Array] = getattr(stock, name)
    inputs, rank = jnp.asarray(inputs), len(window)
    # This also raises Flax's own errors.
    result = jax.eval_shape(lambda x: theirs(x, window, strides, padding, **extras), inputs)
    if inputs.dtype not in FLOAT_TYPES or not 1 <= rank <= 3 or 0 in result.shape:
        return theirs(inputs, window, strides, padding, **extras)
    y = getattr(pool, name)(
        merge_batch(inputs, rank), window, strides=strides or 1, padding=padding, **extras
    )
    return split_batch(y, inputs).astype(result.dtype)


def max_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: PaddingLike = "VALID",
) -> jax.Array:
    """`flax.linen.max_pool`, with the same arguments and results. As there, the strides default to 1."""
    return _pool("max_pool", inputs, window_shape, strides, padding)


def avg_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: PaddingLike = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """`flax.linen.avg_pool`, with the same arguments and results. As there, the strides default to 1."""
    return _pool("avg_pool", inputs, window_shape, strides, padding, count_include_pad=count_include_pad)
