"""AlgoPerf's LibriSpeech Conformer in Linen: only its subsampling and its convolution modules.

Those have a gated linear unit, a depthwise convolution and a batch norm that leaves out the padding.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import linen, values


class MaskedNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Array, valid: Array) -> Array:
        dtype, x = x.dtype, x.astype(jnp.float32)
        count = jnp.maximum((jnp.ones_like(x) * valid).sum((0, 1), keepdims=True), 1.0)
        mean = (x * valid).sum((0, 1), keepdims=True) / count
        variance = ((x - mean) * (x - mean) * valid).sum((0, 1), keepdims=True) / count
        for name, value in ("mean", mean), ("var", variance):
            average = self.variable("batch_stats", name, jnp.ones, value.shape)
            average.value = 0.999 * average.value + 0.001 * value
        gain = (1 + self.param("gain", nn.initializers.zeros, x.shape[-1:])) / jnp.sqrt(variance + 1e-3)
        y = (x - mean) * gain + self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return (y * valid).astype(dtype)


def _convolution_module(x: Array, valid: Array, dtype: DTypeLike) -> Array:
    width = x.shape[-1]
    dense = partial(nn.Dense, width, dtype=dtype)
    x = nn.LayerNorm(dtype=dtype)(x)
    x = dense()(x) * jax.nn.sigmoid(dense()(x)) * valid.astype(x.dtype)
    x = nn.Conv(width, (5,), feature_group_count=width, use_bias=False, dtype=dtype)(x)
    x = dense()(nn.swish(MaskedNorm()(x, valid)))
    return nn.Dropout(0.1, deterministic=False)(x)


class Conformer(nn.Module):
    width: int
    modules: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, spectrogram: Array) -> Array:
        valid = (spectrogram[:, :, :1] > -1).astype(jnp.float32)  # Stands in for the mask of the padding.
        x = spectrogram[..., None]
        for _ in range(2):
            x = nn.relu(nn.Conv(self.width, (3, 3), 2, dtype=self.dtype)(x))
            valid = valid[:, ::2]
            x = x * valid[..., None].astype(x.dtype)
        x = nn.Dense(self.width, dtype=self.dtype)(x.reshape(*x.shape[:2], -1))
        for _ in range(self.modules):
            x = x + _convolution_module(x, valid, self.dtype)
        return x


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    # At some smaller sizes the GPU compiler of JAX 0.11.2 aborts on the plain model, in its Triton fusion.
    width, modules = (16, 1) if tiny else (512, 4)
    spectrogram = values.normal((2, 48, 12) if tiny else (16, 1600, 80))
    return linen.trainable(Conformer(width, modules, dtype), wrap, spectrogram), spectrogram
