"""Makes a Linen module trainable."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import values


def trainable(module: nn.Module, wrap: Wrap, x: np.ndarray) -> Trainable:
    variables = values.fill(jax.eval_shape(module.init, jax.random.key(0), x))
    parameters, model = variables.pop("params"), wrap(module)

    def apply(parameters: Any, state: Any, x: Array) -> tuple[Array, Any]:
        rngs = {"dropout": jax.random.key(1)}
        return model.apply({"params": parameters, **state}, x, mutable=list(state), rngs=rngs)

    return Trainable(parameters, variables, apply)
