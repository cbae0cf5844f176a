"""purejaxql's PQN network for Atari, with layer norm, in Linen. The batch is a rollout of 128 x 32 frames."""

import flax.linen as nn
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import linen, values

ACTIONS = 18


class QNetwork(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        x = frames.transpose(0, 2, 3, 1)
        # The source keeps statistics of the input, and drops the result.
        nn.BatchNorm(use_running_average=False)(x)
        x = x / 255.0
        for features, k, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.Conv(features, (k, k), stride, "VALID", dtype=self.dtype)(x)
            x = nn.relu(nn.LayerNorm(dtype=self.dtype)(x))
        x = nn.Dense(512, dtype=self.dtype)(x.reshape(len(x), -1))
        x = nn.relu(nn.LayerNorm(dtype=self.dtype)(x))
        return nn.Dense(ACTIONS, dtype=self.dtype)(x)


def build(wrap: Wrap, dtype: DTypeLike, tiny: bool) -> tuple[Trainable, np.ndarray]:
    frames = values.pixels((2, 4, 44, 44) if tiny else (4096, 4, 84, 84))
    return linen.trainable(QNetwork(dtype), wrap, frames), frames
