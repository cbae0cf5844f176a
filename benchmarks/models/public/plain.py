"""Variables and a convolution for networks that are plain functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.models.frameworks import Trainable, Wrap
from benchmarks.models.public import values

Variables = dict[str, Array]


class Store:
    """Finds each variable by the order of its use, and makes those that it lacks."""

    def __init__(self, parameters: Variables, state: Variables) -> None:
        self.parameters, self.state, self._used = dict(parameters), dict(state), 0

    def _next_key(self, variables: Variables, name: str, shape: tuple[int, ...]) -> str:
        self._used += 1
        key = f"{self._used:03}_{name}"
        if key not in variables:
            variables[key] = jnp.zeros(shape, jnp.float32)
        return key

    def parameter(self, name: str, *shape: int) -> Array:
        return self.parameters[self._next_key(self.parameters, name, shape)]

    def update_average(self, name: str, value: Array) -> None:
        key = self._next_key(self.state, name, value.shape)
        self.state[key] = 0.9 * self.state[key] + 0.1 * value


def convolve(store: Store, x: Array, features: int, k: int) -> Array:
    kernel = store.parameter("kernel", k, k, x.shape[-1], features).astype(x.dtype)
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def trainable(network: Callable[[Store, Array], Array], wrap: Wrap, x: np.ndarray) -> Trainable:
    def variables(x: Array) -> tuple[Variables, Variables]:
        store = Store({}, {})
        network(store, x)
        return store.parameters, store.state

    def apply(parameters: Variables, state: Variables, x: Array) -> tuple[Array, Variables]:
        store = Store(parameters, state)
        return network(store, x), store.state

    parameters, state = values.fill(jax.eval_shape(variables, x))
    return Trainable(parameters, state, wrap(apply))
