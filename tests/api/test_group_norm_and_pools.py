"""`group_norm`, `max_pool` and `avg_pool` against float64 formulas and lax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from support.programs import random
from support.routes import forced

import jax_cudnn_conv as jcc

ON_GPU = pytest.mark.gpu


def with_pullback(f, dy, *args):
    y, pullback = jax.vjp(f, *args)
    return y, *pullback(dy.astype(y.dtype))


def assert_matches(ours, plain, *args, roundings=2):
    """The value and the gradients, within a few roundings of each array's largest element."""
    dy = random(*jax.eval_shape(ours, *args).shape, seed=1).astype(args[0].dtype)
    got = jax.jit(functools.partial(with_pullback, ours))(dy, *args)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(functools.partial(with_pullback, plain))(
            *(np.asarray(a, np.float64) for a in (dy, *args))
        )
    eps = max(
        float(jnp.finfo(args[0].dtype).eps),
        32 * float(jnp.finfo(jnp.promote_types(args[0].dtype, "float32")).eps),
    )
    for result, exact, like in zip(got, map(np.asarray, want), (dy, *args)):
        assert (result.shape, result.dtype) == (like.shape, like.dtype)
        np.testing.assert_allclose(
            np.asarray(result, np.float64), exact, atol=roundings * eps * np.abs(exact).max()
        )


def plain_group_norm(x, scale, bias, residual, groups, activation):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    y = (grouped - grouped.mean((1, 3), keepdims=True)) / jnp.sqrt(grouped.var((1, 3), keepdims=True) + 1e-5)
    y = y.reshape(len(x), -1, x.shape[-1]) * jnp.atleast_2d(scale)[:, None] + jnp.atleast_2d(bias)[:, None]
    return activation(y.reshape(x.shape) + residual)


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "activation", "modulated"),
    [
        ((3, 5, 4, 16), 4, "float32", "silu", False),
        ((2, 9, 6), 6, "bfloat16", "tanh", True),
        ((2, 3, 4, 2, 9), 1, "float16", "gelu_exact", True),
        ((4, 8, 3), 3, "float64", "sigmoid", False),
        pytest.param((5, 37, 29, 320), 32, "bfloat16", "silu", True, marks=ON_GPU),
        pytest.param((300, 7, 7, 20), 5, "float16", "gelu_exact", False, marks=ON_GPU),
        pytest.param((2, 64, 64, 3), 3, "float32", "tanh", True, marks=ON_GPU),
        pytest.param((3, 33, 35), 7, "float32", "gelu_exact", True, marks=ON_GPU),
        pytest.param((3, 1, 8), 2, "float64", "hard_swish", True, marks=ON_GPU),
    ],
)
def test_group_norm(shape, groups, dtype, activation, modulated, implementation):
    function = (
        functools.partial(jax.nn.gelu, approximate=False)
        if activation == "gelu_exact"
        else getattr(jax.nn, activation)
    )
    vector = (shape[0], shape[-1]) if modulated else shape[-1:]
    args = (3 + random(*shape), 1 + random(*vector) / 4, random(*vector, seed=2), random(*shape, seed=3))

    def ours(x, scale, bias, residual):
        settings = {"activation": activation, "implementation": implementation}
        return jcc.group_norm(x, scale, bias, groups=groups, residual=residual, **settings)

    with jax.enable_x64(dtype == "float64"):
        plain = functools.partial(plain_group_norm, groups=groups, activation=function)
        assert_matches(ours, plain, *(a.astype(dtype) for a in args))


POOLS = [
    ((2, 9, 8, 8), (3, 3), (2, 2), ((1, 1), (1, 1)), "bfloat16"),
    ((3, 11, 5), (4,), (1,), "SAME", "float32"),
    ((2, 4, 5, 6, 3), (2, 1, 3), (2, 2, 4), "VALID", "float16"),
    ((2, 7, 7, 6), (2, 3), (3, 2), ((1, 0), (2, 2)), "float64"),
    pytest.param((5, 57, 55, 264), (3, 3), (2, 2), "SAME", "float16", marks=ON_GPU),
    pytest.param((64, 64, 64, 16), (2, 2), (2, 2), "VALID", "bfloat16", marks=ON_GPU),
    pytest.param((2, 12, 13, 14, 36), (3, 4, 5), (1, 2, 3), "SAME", "float32", marks=ON_GPU),
]


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("kind", ["max", "avg", "avg without padding"])
@pytest.mark.parametrize(("shape", "window", "strides", "padding", "dtype"), POOLS)
def test_pools(shape, window, strides, padding, dtype, kind, implementation):
    name, extras = f"{kind[:3]}_pool", {"count_include_pad": False} if "without" in kind else {}
    settings = {"strides": strides, "padding": padding, **extras}
    x = np.round(2 * random(*shape)).astype(dtype)  # Full of ties.
    with jax.enable_x64(dtype == "float64"):
        ours = functools.partial(getattr(jcc, name), window=window, implementation=implementation, **settings)
        assert_matches(ours, lambda x: getattr(nn, name)(x, window, **settings), x)


def test_channels_first_negative_padding_and_the_default_stride():
    x = random(2, 3, 9, 8)
    expected = x[:, :, 1:, :].reshape(2, 3, 4, 2, 4, 2)
    for pool, reduce in (jcc.max_pool, np.max), (jcc.avg_pool, np.mean):
        y = pool(x, 2, padding=[(-1, 0), 0], channels_first=True)
        np.testing.assert_allclose(y, reduce(expected, (3, 5)), atol=1e-6)
    first = jcc.group_norm(x, groups=3, channels_first=True)
    np.testing.assert_allclose(first.std((2, 3)), 1, atol=1e-4)


def test_a_nan_propagates_and_minus_infinity_stays():
    x = np.array([1, np.nan, 3, 4, -np.inf, -np.inf], np.float32).reshape(1, 6, 1)
    np.testing.assert_array_equal(jcc.max_pool(x, 2).ravel(), [np.nan, 4, -np.inf])


def test_a_very_large_window_runs_on_xla():
    x = random(1, 20, 20, 2)
    np.testing.assert_array_equal(jcc.max_pool(x, 20)[:, 0, 0], x.max((1, 2)))


@pytest.mark.parametrize(
    "f",
    [
        functools.partial(jcc.max_pool, window=3, strides=2),
        functools.partial(jcc.avg_pool, window=3, strides=2),
        functools.partial(jcc.group_norm, groups=2, activation="elu"),
    ],
    ids=["max", "avg", "group"],
)
@pytest.mark.slow
def test_both_modes_second_order_and_vmap(f, x64):
    x = random(2, 2, 5, 5, 4).astype(np.float64)
    check_grads(jax.jit(jax.vmap(f)), (x,), 1, eps=1e-6)
    check_grads(jax.jit(jax.grad(lambda x: jnp.sin(f(x)).sum())), (x[0],), 1, ["rev"], eps=1e-6)
    np.testing.assert_allclose(jax.vmap(f)(x)[1], f(x[1]), atol=1e-12)


@ON_GPU
def test_gradients_repeat_bit_for_bit():
    def f(x):
        return jcc.avg_pool(jcc.max_pool(jcc.group_norm(x, groups=4), 3, strides=1), 3, strides=2)

    step, x = jax.jit(jax.grad(lambda x: lax.square(f(x)).sum())), random(8, 65, 65, 32)
    np.testing.assert_array_equal(step(x), step(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jcc.group_norm(np.ones((2, 4)), groups=2), "at least 3 dimensions"),
        (lambda: jcc.group_norm(np.ones((2, 3, 4)), groups=3), "must divide x's 4 channels"),
        (lambda: jcc.group_norm(np.ones((2, 3, 4)), np.ones(3), groups=2), r"scale must have shape \(4,\)"),
        (
            lambda: jcc.group_norm(np.ones((2, 3, 4)), groups=2, implementation="cudnn"),
            "cuDNN has no group norm",
        ),
        (lambda: jcc.max_pool(np.ones((2, 4)), 2), "1 to 3 spatial dimensions"),
        (lambda: jcc.max_pool(np.ones((2, 3, 4)), 4), "smaller than"),
        (lambda: jcc.avg_pool(np.ones((2, 3, 4)), 0), "window must be at least 1"),
        (lambda: jcc.avg_pool(np.ones((2, 3, 4)), 2, padding=2**31), "too large"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
