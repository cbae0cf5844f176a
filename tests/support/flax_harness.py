"""Runs a layer of ours and one of Flax's through either API, as a function of the same variables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_cudnn_conv as jcc

both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])
OURS = {"linen": jcc.linen, "nnx": jcc.nnx}
STOCK = {"linen": nn, "nnx": nnx}
STATISTICS = ("mean", "var")
# Errors as a share of an array's largest value. Each side rounds several times on the way to a gradient:
# eight roundings of bfloat16, and for float32 a quarter of one rounding to TF32.
HALF, SINGLE = 2**-5, 2**-13


def normal(shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if jnp.issubdtype(dtype, jnp.complexfloating) else real).astype(dtype)


class Layer:
    """One layer, with its variables in a flat dictionary. Arguments are Linen's, whichever the API."""

    def __init__(self, modules, api, name, **arguments):
        if "Conv" in name:  # The tests bring their own values, and a random initialiser is slow to trace.
            arguments["kernel_init"] = jax.nn.initializers.zeros
        self.api, self.name, self.cls, self.arguments = api, name, getattr(modules[api], name), arguments

    def _module(self, x, key):
        if self.api == "linen":
            return self.cls(**self.arguments)
        arguments = dict(self.arguments)
        if self.name == "BatchNorm":
            return self.cls(x.shape[arguments.get("axis", -1)], **arguments, rngs=nnx.Rngs(key))
        return self.cls(x.shape[-1], arguments.pop("features"), **arguments, rngs=nnx.Rngs(key))

    def init(self, key, x, **call):
        if self.api == "nnx":
            return nnx.to_pure_dict(nnx.state(self._module(x, key), (nnx.Param, nnx.BatchStat)))
        variables = self._module(x, key).init(key, x, **call)
        return {**variables.get("params", {}), **variables.get("batch_stats", {})}

    def random_variables(self, x, **call):
        """Unlike the initial ones, these make a mistake in a bias, a scale or a statistic show."""
        shapes = jax.eval_shape(lambda x: self.init(jax.random.key(0), x, **call), x)
        values = {name: normal(v.shape, v.dtype, seed) for seed, (name, v) in enumerate(shapes.items(), 1)}
        return {name: abs(v) + v.dtype.type(0.5) if name == "var" else v for name, v in values.items()}

    def __call__(self, variables, x, **call):
        """The output, and the running statistics after the call."""
        statistics = {name: variables[name] for name in STATISTICS if name in variables}
        module = self._module(x, jax.random.key(0))
        if self.api == "nnx":
            nnx.update(module, variables)
            y = module(x, **call)
            return y, {name: getattr(module, name)[...] for name in statistics}
        params = {name: value for name, value in variables.items() if name not in statistics}
        y, updated = module.apply({"params": params, "batch_stats": statistics}, x, **call, mutable=True)
        return y, updated["batch_stats"]


def results(function, variables, x, device=None):
    """The output, the statistics and the gradients of `function(variables, x)`."""

    def run(variables, x):
        y, pullback, statistics = jax.vjp(function, variables, x, has_aux=True)
        gradients, dx = pullback(jnp.asarray(normal(y.shape, y.dtype, seed=9)))
        gradients = {name: value for name, value in gradients.items() if name not in STATISTICS}
        differentiable = jnp.issubdtype(x.dtype, jnp.inexact)
        return {
            "y": y,
            "statistics": statistics,
            "gradients": gradients,
            "dx": dx if differentiable else None,
        }

    with jax.default_device(device):
        return jax.device_get(jax.jit(run)(variables, x))


def assert_same(actual, expected, tolerance):
    """The same tree, shapes and types, and errors within `tolerance` of each array's largest value."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual)):
        got, want = np.asarray(got).astype(np.complex128), np.asarray(want).astype(np.complex128)
        bound = tolerance * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, 0, bound, equal_nan=False, err_msg=jax.tree_util.keystr(path))


def assert_same_function(ours, stock, variables, x, half=False):
    """`stock` runs on the CPU, where XLA does not spend a second tuning each convolution."""
    tolerance = HALF if half else SINGLE
    assert_same(results(ours, variables, x), results(stock, variables, x, jax.devices("cpu")[0]), tolerance)


def assert_drop_in(api, name, x, arguments, call=None, half=False):
    call = call or {}
    ours, stock = (Layer(modules, api, name, **arguments) for modules in (OURS, STOCK))
    variables = stock.random_variables(x, **call)
    assert_same(ours.random_variables(x, **call), variables, 0)
    assert_same_function(
        lambda *operands: ours(*operands, **call),
        lambda *operands: stock(*operands, **call),
        variables,
        x,
        half,
    )
