"""Seeded parameters and inputs, made on the host so that compiling needs no device memory."""

import math
from typing import Any

import jax
import numpy as np

from benchmarks.problems import Shape

GAINS = ("scale", "var", "gamma", "alpha")
OFFSETS = ("bias", "mean")


def _own_name(path: Any) -> str:
    """NNX keeps a variable's array one level below its name."""
    names = [jax.tree_util.keystr((key,)) for key in path]
    return [name for name in names if name != ".value"][-1]


def fill(shapes: Any, output_axis: int = -1) -> Any:
    """Gains near one, biases near zero, and kernels with a variance of 1 / fan-in."""
    rng = np.random.default_rng(0)

    def value(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        name, noise = _own_name(path), rng.standard_normal(leaf.shape, np.float32)
        if any(word in name for word in GAINS) or ("weight" in name and leaf.ndim == 1):
            return 1 + 0.1 * np.abs(noise)
        if any(word in name for word in OFFSETS) or leaf.ndim < 2:
            return 0.1 * noise
        return noise / math.sqrt(leaf.size / leaf.shape[output_axis])

    return jax.tree.map_with_path(value, shapes)


def normal(shape: Shape) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def pixels(shape: Shape) -> np.ndarray:
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)
