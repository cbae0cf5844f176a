"""keras-hub's DeepLabV3+ on a ResNet-18, in Linen: an atrous pyramid, dropout and bilinear resizing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import linen, values

CLASSES = 21


def _resize(x: Array, like: Array) -> Array:
    return jax.image.resize(x, (len(x), *like.shape[1:3], x.shape[-1]), "bilinear", antialias=False)


def _conv_norm(x: Array, features: int, k: int, dtype: DTypeLike, stride: int = 1, rate: int = 1) -> Array:
    x = nn.Conv(features, (k, k), stride, kernel_dilation=rate, use_bias=False, dtype=dtype)(x)
    return nn.BatchNorm(use_running_average=False, dtype=dtype)(x)


def _backbone(images: Array, base: int, blocks: int, dtype: DTypeLike) -> list[Array]:
    """The result of each stage."""
    x = nn.relu(_conv_norm(images, base, 7, dtype, stride=2))
    x, stages = nn.max_pool(x, (3, 3), (2, 2), "SAME"), []
    for stage in range(3):
        for block in range(blocks):
            width, stride = base << stage, 2 if stage and not block else 1
            skip = _conv_norm(x, width, 1, dtype, stride) if stride > 1 else x
            y = nn.relu(_conv_norm(x, width, 3, dtype, stride))
            x = nn.relu(_conv_norm(y, width, 3, dtype) + skip)
        stages.append(x)
    return stages


def _atrous_pyramid(x: Array, width: int, dtype: DTypeLike) -> Array:
    branches = [nn.relu(_conv_norm(x, width, 1, dtype))]
    branches += [nn.relu(_conv_norm(x, width, 3, dtype, rate=rate)) for rate in (6, 12, 18)]
    pooled = nn.relu(_conv_norm(x.mean((1, 2), keepdims=True), width, 1, dtype))
    x = jnp.concatenate([*branches, _resize(pooled, like=x)], -1)
    return nn.Dropout(0.1, deterministic=False)(nn.relu(_conv_norm(x, width, 1, dtype)))


class DeepLab(nn.Module):
    base: int
    blocks: int
    head_width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, images: Array) -> Array:
        fine, _, coarse = _backbone(images, self.base, self.blocks, self.dtype)
        context = _resize(_atrous_pyramid(coarse, self.head_width, self.dtype), like=fine)
        x = jnp.concatenate([context, nn.relu(_conv_norm(fine, 48, 1, self.dtype))], -1)
        x = _resize(nn.relu(_conv_norm(x, self.head_width, 1, self.dtype)), like=images)
        return nn.Conv(CLASSES, (1, 1), use_bias=False, dtype=self.dtype)(x)


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    base, blocks, head_width = (4, 1, 8) if tiny else (64, 2, 256)
    images = values.normal((4, 64, 64, 3) if tiny else (6, 512, 512, 3))
    return linen.trainable(DeepLab(base, blocks, head_width, dtype), wrap, images), images
