"""An operator's forward pass and gradients in JAX, through this package or through lax and Flax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_cudnn_conv as jcc
from benchmarks import data
from benchmarks.problems import Conv, Norm, Operand, Operator, Pool


def our_conv(case: Conv, *operands: Array) -> Array:
    function: Callable[..., Array] = jcc.conv_transpose if case.transposed else jcc.conv
    return function(
        *operands,
        strides=case.stride,
        padding=case.padding,
        dilation=case.dilation,
        groups=case.groups,
        activation=case.activation,
        channels_first=case.channels_first,
    )


def stock_conv(case: Conv, x: Array, kernel: Array, bias: Array | None = None) -> Array:
    rank = len(case.size)
    space = "DHW"[3 - rank :]
    batch, window = (f"NC{space}", f"OI{space}") if case.channels_first else (f"N{space}C", f"{space}IO")
    numbers, strides = (batch, window, batch), (case.stride,) * rank
    if case.transposed:
        padding = [(case.k - 1 - case.padding,) * 2] * rank
        y = lax.conv_transpose(x, kernel, strides, padding, dimension_numbers=numbers)  # type: ignore[arg-type]
    else:
        pairs, dilation = [(case.padding, case.padding)] * rank, (case.dilation,) * rank
        y = lax.conv_general_dilated(x, kernel, strides, pairs, None, dilation, numbers, case.groups)
    return getattr(jax.nn, case.activation)(y + bias) if case.activation and bias is not None else y


def our_norm(case: Norm, x: Array, scale: Array, bias: Array, residual: Array | None = None) -> Array:
    if case.groups:
        return jcc.group_norm(
            x, scale, bias, groups=case.groups, residual=residual, activation=case.activation
        )
    return jcc.batch_norm(x, scale, bias, residual=residual, activation=case.activation)[0]


def stock_norm(case: Norm, x: Array, scale: Array, bias: Array, residual: Array | None = None) -> Array:
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": bias, "var": scale}}
    layer = (
        nn.GroupNorm(case.groups, dtype=case.dtype) if case.groups else nn.BatchNorm(False, dtype=case.dtype)
    )
    y, _ = layer.apply(variables, x, mutable=["batch_stats"])
    return nn.relu(y if residual is None else y + residual)


def our_pool(case: Pool, x: Array) -> Array:
    return getattr(jcc, f"{case.kind}_pool")(x, 3, strides=2, padding=1)


def stock_pool(case: Pool, x: Array) -> Array:
    return getattr(nn, f"{case.kind}_pool")(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


_FUNCTIONS: dict[type, Any] = {
    Conv: (our_conv, stock_conv),
    Norm: (our_norm, stock_norm),
    Pool: (our_pool, stock_pool),
}


class OperatorStep:
    def __init__(self, case: Operator, contender: str) -> None:
        self.case, self.stock = case, contender == "xla"
        self.forward = partial(_FUNCTIONS[type(case)][self.stock], case)
        self._fill, self._sample = jax.jit(self._filled), jax.jit(self._sampled)

    def function(self, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        if self.case.forward_only:
            return (self.forward(*inputs),)
        if isinstance(self.case, Conv) and self.case.per_sample:
            gradient = jax.grad(lambda kernel, x, dy: jnp.vdot(self.forward(x[None], kernel)[0], dy))
            return (jax.vmap(gradient, (None, 0, 0))(inputs[1], inputs[0], dy),)
        y, backward = jax.vjp(self.forward, *inputs)
        # The barrier keeps the two directions apart, as they are inside a network.
        y, dy = lax.optimization_barrier((y, dy))
        return (y, *backward(dy))

    def jit(self) -> Any:
        return jax.jit(self.function)

    def shapes(self) -> list[Any]:
        return self._fill.eval_shape(self._noise())

    def arguments(self) -> list[Array]:
        return self._fill(self._noise())

    def next_arguments(self, arguments: list[Array], results: tuple[Array, ...]) -> list[Array]:
        return arguments

    def samples(self, results: tuple[Array, ...]) -> data.Samples:
        return np.asarray(self._sample(results)).tolist()

    def _noise(self) -> list[np.ndarray]:
        return [data.noise(seed) for seed in range(len(data.arguments(self.case)))]

    def _filled(self, noise: list[Array]) -> list[Array]:
        arrays = []
        for values, operand in zip(noise, data.arguments(self.case)):
            array = jnp.resize((values * operand.spread).astype(operand.dtype), operand.shape)
            array = self._switch_convention(array, operand)
            arrays.append(array.transpose(operand.channels_first_axes) if self.case.channels_first else array)
        return arrays

    def _sampled(self, results: tuple[Array, ...]) -> Array:
        samples = []
        for array, operand in zip(results, data.results(self.case)):
            if self.case.channels_first:
                array = array.transpose(np.argsort(operand.channels_first_axes).tolist())
            array = self._switch_convention(array, operand)
            samples.append(array[data.sample_positions(operand.shape)].astype("float32"))
        return jnp.stack(samples)

    def _switch_convention(self, array: Array, operand: Operand) -> Array:
        """Between our transposed kernel and the one that lax and Flax take by default, either way."""
        if self.stock and operand.is_kernel and isinstance(self.case, Conv) and self.case.transposed:
            return jnp.flip(array, range(array.ndim - 2)).swapaxes(-1, -2)
        return array
