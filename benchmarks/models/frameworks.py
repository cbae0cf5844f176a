"""ResNet-50 as users of Keras, Haiku and Equinox have it. Each function imports its framework."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.layers import CLASSES

Shape = tuple[int, ...]
Wrap = Callable[[Any], Any]


class Trainable(NamedTuple):
    parameters: Any
    state: Any
    apply: Callable[[Any, Any, Array], tuple[Array, Any]]  # To the output and the new state.


def _in_bfloat16(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), tree)


def keras_resnet50(shape: Shape, wrap: Wrap) -> Trainable:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    keras.utils.set_random_seed(0)
    model = wrap(keras.applications.ResNet50(weights=None, input_shape=shape[1:], classifier_activation=None))
    parameters, state = (
        [v.value for v in kind] for kind in (model.trainable_variables, model.non_trainable_variables)
    )
    return Trainable(
        parameters,
        state,
        lambda parameters, state, x: model.stateless_call(parameters, state, x, training=True),
    )


def haiku_resnet50(shape: Shape, wrap: Wrap) -> Trainable:
    import haiku as hk

    model = wrap(hk.transform_with_state(lambda x: hk.nets.ResNet50(CLASSES)(x, is_training=True)))

    def apply(parameters: Any, state: Any, x: Array) -> tuple[Array, Any]:
        y, new = model.apply(_in_bfloat16(parameters), state, None, x)
        return y, jax.tree.map(lambda after, before: after.astype(before.dtype), new, state)

    parameters, state = model.init(jax.random.key(0), jnp.zeros((1, *shape[1:])))
    return Trainable(parameters, state, apply)


def equinox_resnet50(shape: Shape, wrap: Wrap) -> Trainable:
    """Channels first, and written for one sample."""
    import equinox as eqx

    keys = iter(jax.random.split(jax.random.key(0), 64))

    class Unit(eqx.Module):
        conv: eqx.nn.Conv2d
        norm: eqx.nn.BatchNorm

        def __init__(self, width: int, features: int, k: int, stride: int = 1) -> None:
            self.conv = eqx.nn.Conv2d(width, features, k, stride, k // 2, use_bias=False, key=next(keys))
            self.norm = eqx.nn.BatchNorm(features, "batch", mode="batch")

        def __call__(self, x: Array, state: Any) -> tuple[Array, Any]:
            y, state = self.norm(self.conv(x), state)
            return y.astype(x.dtype), state

    class ResNet(eqx.Module):
        stem: Unit
        blocks: list[list[Unit]]
        head: eqx.nn.Linear

        def __init__(self) -> None:
            self.stem, self.blocks, width = Unit(3, 64, 7, 2), [], 64
            for stage, blocks in enumerate((3, 4, 6, 3)):
                for block in range(blocks):
                    inner, stride = 64 << stage, 2 if stage and not block else 1
                    units = [Unit(width, inner, 1), Unit(inner, inner, 3, stride), Unit(inner, 4 * inner, 1)]
                    self.blocks.append(units if block else [*units, Unit(width, 4 * inner, 1, stride)])
                    width = 4 * inner
            self.head = eqx.nn.Linear(width, CLASSES, key=next(keys))

        def __call__(self, x: Array, state: Any) -> tuple[Array, Any]:
            x, state = self.stem(x, state)
            x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))
            for first, second, third, *projection in self.blocks:
                y, state = first(x, state)
                y, state = second(jax.nn.relu(y), state)
                y, state = third(jax.nn.relu(y), state)
                skip, state = projection[0](x, state) if projection else (x, state)
                x = jax.nn.relu(y + skip)
            return self.head(x.mean((1, 2))), state

    model, state = eqx.nn.make_with_state(ResNet)()
    parameters, static = eqx.partition(wrap(model), eqx.is_inexact_array)

    def apply(parameters: Any, state: Any, x: Array) -> tuple[Array, Any]:
        model = eqx.combine(_in_bfloat16(parameters), static)
        return jax.vmap(model, (0, None), (0, None), "batch")(jnp.moveaxis(x, -1, 1), state)

    return Trainable(parameters, state, apply)


MODELS = {"keras": keras_resnet50, "haiku": haiku_resnet50, "equinox": equinox_resnet50}
