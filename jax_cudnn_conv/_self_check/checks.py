"""Each check compares a function's value with a definition's, and its gradients with finite differences."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy import ndarray

import jax_cudnn_conv as jcc

from . import definitions

_TOLERANCE = 1e-4
_STEP = 1e-6
_DIRECTIONS = 4


@dataclasses.dataclass(frozen=True)
class Check:
    function: Callable[..., Any]  # Of several results, the first is compared.
    definition: Callable[..., ndarray]
    shapes: Sequence[tuple[int, ...]]

    def run(self) -> str:
        """Returns the routes that ran, or raises an AssertionError that says what is wrong."""
        rng = np.random.default_rng(0)
        operands = [rng.normal(size=shape).astype(np.float32) for shape in self.shapes]
        exact = [operand.astype(np.float64) for operand in operands]
        expected = self.definition(*exact)
        cotangent = rng.normal(size=expected.shape).astype(np.float32)

        def value_and_gradients(*operands: Any) -> list[Any]:
            out, pullback = jax.vjp(lambda *operands: jax.tree.leaves(self.function(*operands))[0], *operands)
            return [out, *pullback(cotangent)]

        value, *gradients = map(np.asarray, jax.jit(value_and_gradients)(*operands))
        _compare("the value", value, expected, np.abs(expected).max())
        for index, gradient in enumerate(gradients):
            for direction in rng.normal(size=(_DIRECTIONS, *gradient.shape)):
                slope = np.vdot(cotangent, self._derivative(exact, index, direction))
                name = f"the gradient of operand {index}"
                _compare(name, np.vdot(gradient, direction), slope, np.linalg.norm(gradient))
        return ", ".join(sorted({row.route for row in jcc.explain(value_and_gradients, *operands).rows}))

    def _derivative(self, operands: list[ndarray], index: int, direction: ndarray) -> ndarray:
        ahead, behind = (
            self.definition(*operands[:index], operands[index] + step * direction, *operands[index + 1 :])
            for step in (_STEP, -_STEP)
        )
        return (ahead - behind) / (2 * _STEP)


def _compare(name: str, got: Any, expected: Any, size: Any) -> None:
    error = np.abs(got - expected).max()
    if not (np.isfinite(error) and error <= _TOLERANCE * size):
        raise AssertionError(f"{name} is off by {error:.2g}, where its size is {size:.2g}")


_X, _KERNEL, _CHANNELS = (2, 8, 8, 8), (3, 3, 8, 8), (8,)
_WINDOW: dict[str, Any] = {"padding": 1, "precision": "highest"}
_POOL: dict[str, Any] = {"window": 3, "strides": 2, "padding": 1}
CHECKS = {
    "conv": Check(
        partial(jcc.conv, activation="elu", **_WINDOW),
        lambda x, kernel, bias: definitions.elu(definitions.conv(x, kernel) + bias),
        [_X, _KERNEL, _CHANNELS],
    ),
    "conv, depthwise": Check(
        partial(jcc.conv, groups=8, **_WINDOW), definitions.depthwise_conv, [_X, (3, 3, 1, 8)]
    ),
    "conv_transpose": Check(
        partial(jcc.conv_transpose, strides=2, **_WINDOW),
        partial(definitions.conv_transpose, stride=2),
        [_X, _KERNEL],
    ),
    "conv_backward_data": Check(
        partial(jcc.conv_backward_data, input_shape=_X, **_WINDOW), definitions.conv_transpose, [_X, _KERNEL]
    ),
    "conv_backward_filter": Check(
        partial(jcc.conv_backward_filter, kernel_shape=_KERNEL, **_WINDOW),
        definitions.conv_backward_filter,
        [_X, _X],
    ),
    "batch_norm": Check(
        partial(jcc.batch_norm, activation="elu"),
        lambda *operands: definitions.elu(definitions.batch_norm(*operands)),
        [_X, _CHANNELS, _CHANNELS],
    ),
    "conv_batch_norm": Check(
        partial(jcc.conv_batch_norm, **_WINDOW),
        lambda x, kernel, *vectors: definitions.batch_norm(definitions.conv(x, kernel), *vectors),
        [_X, _KERNEL, _CHANNELS, _CHANNELS],
    ),
    "group_norm": Check(
        partial(jcc.group_norm, groups=2),
        partial(definitions.group_norm, groups=2),
        [_X, _CHANNELS, _CHANNELS],
    ),
    "max_pool": Check(partial(jcc.max_pool, **_POOL), partial(definitions.max_pool, stride=2), [_X]),
    "avg_pool": Check(partial(jcc.avg_pool, **_POOL), partial(definitions.avg_pool, stride=2), [_X]),
}
