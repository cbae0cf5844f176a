"""A network's training step in Flax, over stock layers or this package's."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_cudnn_conv as jcc
from benchmarks import data
from benchmarks.networks import CLASSES, Layers
from benchmarks.problems import Network

DTYPE = jnp.bfloat16
OPTIMIZER = optax.sgd(1e-3, momentum=0.9)


def _conv_arguments(x: Array, features: int, k: int, stride: int, groups: int) -> dict[str, Any]:
    window = {"kernel_size": (k,) * (x.ndim - 2), "strides": stride, "padding": k // 2}
    return {"features": features, "feature_group_count": groups, "dtype": DTYPE, **window}


class StockLayers(Layers):
    def __init__(self, library: Any = nn) -> None:
        self.library = library

    def conv(self, x: Array, features: int, k: int, stride: int = 1, groups: int = 1) -> Array:
        return self.library.Conv(**_conv_arguments(x, features, k, stride, groups), use_bias=False)(x)

    def conv_transpose(self, x: Array, features: int, k: int, stride: int) -> Array:
        rank = x.ndim - 2
        layer = self.library.ConvTranspose(
            features, (k,) * rank, (stride,) * rank, use_bias=False, dtype=DTYPE
        )
        return layer(x)

    def norm(self, x: Array, activation: str | None, residual: Array | None = None) -> Array:
        y = nn.BatchNorm(False, dtype=DTYPE)(x)
        y = y if residual is None else y + residual
        return getattr(nn, activation)(y) if activation else y

    def max_pool(self, x: Array) -> Array:
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    def concatenate(self, a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b], -1)

    def classify(self, x: Array) -> Array:
        return nn.Dense(CLASSES, dtype=DTYPE)(x.mean((1, 2)))


class DropInLayers(StockLayers):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(jcc.linen)
        self.inplace = inplace

    def norm(self, x: Array, activation: str | None, residual: Array | None = None) -> Array:
        layer = self.library.BatchNorm(False, dtype=DTYPE, activation=activation, inplace=self.inplace)
        return layer(x, residual=residual)


class FusedLayers(DropInLayers):
    def conv_norm(
        self,
        x: Array,
        features: int,
        k: int,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = None,
        residual: Array | None = None,
    ) -> Array:
        arguments = _conv_arguments(x, features, k, stride, groups)
        layer = self.library.ConvBatchNorm(**arguments, use_running_average=False, activation=activation)
        return layer(x, residual=residual)


class Model(nn.Module):
    case: Network
    contender: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.contender in ("xla", "accelerate"):
            return self.case.apply(StockLayers(), x)
        if self.contender in ("layers", "inplace"):
            return self.case.apply(DropInLayers(self.contender == "inplace"), x)
        return self.case.apply(FusedLayers(), x)


def _initial_value(path: Any, variable: jax.ShapeDtypeStruct) -> np.ndarray:
    """Depends on the variable's kind and shape alone, so that every contender starts from the same."""
    if path[-1].key == "kernel":
        return np.resize(data.noise(1), variable.shape) / np.float32(math.prod(variable.shape[:-1]) ** 0.5)
    return np.full(variable.shape, path[-1].key in ("scale", "var"), np.float32)


class NetworkStep:
    def __init__(self, case: Network, contender: str) -> None:
        self.model = Model(case, contender)
        self.function = jcc.accelerate(self._train) if contender == "accelerate" else self._train
        self._images = jax.jit(lambda noise: jnp.resize(noise.astype(DTYPE), case.shape))
        self._x = self._images.eval_shape(data.noise(0))
        variables = jax.eval_shape(lambda x: self.model.init(jax.random.key(0), x), self._x)
        variables = jax.tree.map_with_path(_initial_value, variables)
        optimizer = jax.eval_shape(OPTIMIZER.init, variables["params"])
        optimizer = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), optimizer)
        self._state = variables["params"], variables["batch_stats"], optimizer

    def _train(self, state: Any, x: Array) -> tuple[Any, Array]:
        params, statistics, optimizer = state

        def objective(params: Any) -> tuple[Array, Any]:
            y, new = self.model.apply(
                {"params": params, "batch_stats": statistics}, x, mutable=["batch_stats"]
            )
            return jnp.mean(jnp.square(y.astype("float32") - 1)), new["batch_stats"]

        (loss, new_statistics), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, optimizer = OPTIMIZER.update(gradients, optimizer)
        return (optax.apply_updates(params, updates), new_statistics, optimizer), loss

    def jit(self) -> Any:
        return jax.jit(self.function, donate_argnums=0)

    def shapes(self) -> list[Any]:
        return [jax.eval_shape(lambda state: state, self._state), self._x]

    def arguments(self) -> list[Any]:
        return [jax.device_put(self._state, may_alias=False), self._images(data.noise(0))]

    def next_arguments(self, arguments: list[Any], results: tuple[Any, Array]) -> list[Any]:
        return [results[0], arguments[1]]

    def samples(self, results: tuple[Any, Array]) -> data.Samples:
        """The first loss and the gradient's norm. In a deep network single elements are chaotic."""
        (_, _, momentum), loss = jax.device_get(results)
        return [[float(loss)], [math.hypot(*(np.linalg.norm(leaf) for leaf in jax.tree.leaves(momentum)))]]
