"""Pooling that is written as a reshape and a reduction, and what only looks like it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import relu
from support.changed_blocks import in_windows
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_fuses,
    assert_fuses_in_half,
    assert_fuses_on_shards,
    standardise,
)
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc

ARGS = X, KERNEL, VECTOR


def tied(x):
    return lax.stop_gradient(jnp.round(x)) + (x - lax.stop_gradient(x))


def pool(x):
    return in_windows(x).max((2, 4))


def channels_first(x, w, v):
    z = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")
    return tied(z).reshape(3, 8, 2, 3, 2, 2).max((3, 5))


CASES = {
    "ties share": (lambda x, w, v: pool(tied(x)), ["shared max pool"]),
    "after a layer": (lambda x, w, v: pool(relu(conv(x, w) + v)), ["conv, bias, relu, shared max pool"]),
    "after a norm": (lambda x, w, v: pool(relu(standardise(tied(x)))), ["batch norm, relu, shared max pool"]),
    "channels first": (channels_first, ["shared max pool"]),
    "a mean, halved": (lambda x, w, v: in_windows(x).mean((2, 4)) / 2, ["sum pool"]),
    "a sum of rows": (lambda x, w, v: x.reshape(3, 2, 3, 4, 8).sum(2), ["sum pool"]),
    "distant pixels": (lambda x, w, v: tied(x).reshape(3, 2, 3, 2, 2, 8).max((1, 3)), []),
    "one axis after the other": (lambda x, w, v: in_windows(tied(x)).max(4).max(2), []),
    "channels": (lambda x, w, v: tied(x).reshape(3, 6, 4, 4, 2).max(-1), []),
    "a large window": (lambda x, w, v: tied(x).reshape(3, 2, 3, 1, 4, 8).max((2, 4)), []),
}


@pytest.mark.parametrize("name", CASES)
def test_pools_and_near_misses(name):
    f, expected = CASES[name]
    assert_fuses(f, *ARGS, expected=expected)


def test_a_mean_of_a_half_type_is_one_pass():
    assert_fuses_in_half(lambda x: in_windows(x).mean((2, 4)), X, expected=["sum pool"])


def test_values_that_are_not_finite_keep_their_gradients():
    x = X.copy()
    x[0, 0, 0, 0], x[1, :2, 1], x[2, :2, :2] = np.nan, np.inf, -np.inf

    def value_and_gradient(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).sum())(x)))(x)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = value_and_gradient(pool)
    for got, want in zip(value_and_gradient(jcc.fuse(pool)), expected):
        np.testing.assert_array_equal(got, want)


def block(x, w, v):
    return pool(tied(conv(x, w) * v))


@pytest.mark.parametrize("name", ["jvp", "second order", "ensemble"])
def test_transformations(name):
    assert_trees_close(jax.jit(AROUND[name](jcc.fuse(block)))(*ARGS), on_cpu(AROUND[name](block), *ARGS))


def test_explicit_sharding():
    def f(x):  # JAX splits only one axis of such an array at a time.
        return tied(x).reshape(4, 3, 2, 4, 8).max(2)

    assert_fuses_on_shards(f, [random(4, 6, 4, 8)], "explicit", [P("data")])
