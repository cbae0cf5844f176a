"""NaN, infinity and the kinks go through fused activations exactly as through `jax.nn`'s."""

import jax
import numpy as np
import pytest
from support import reference
from support.norm_problems import Norm
from support.problems import Conv
from support.routes import forced, over_routes

import jax_cudnn_conv as jcc

FUSED = reference.ACTIVATIONS[2:]
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 6, -200, 200, 1])


def with_slopes(function, at):
    y, backward = jax.vjp(function, at)
    return function(at), y, *backward(np.ones(y.shape, y.dtype))


@over_routes(
    "special",
    {
        "conv": Conv((4, 8), (1, 1), (8, 8), "bfloat16", residual=True),
        "depthwise": Conv((4, 8), (1, 1), (8, 8), groups=8, residual=True),
        "norm": Norm((2, 4, 8, 8), residual=True, given=True, bias=False),
    },
)
def test_values_and_slopes(problem):
    arrays = problem.arrays()
    # With zeros all around, the pre-activation is the special value itself, from either argument.
    arrays |= {name: np.zeros_like(arrays[name]) for name in ("x", "residual", "mean") if name in arrays}
    arrays["residual"][0, 0] = SPECIAL[:, None]
    arrays["x"][1, 0, :3, 0] = SPECIAL[:3]
    with np.errstate(invalid="ignore"):
        z = problem.pre_activation(arrays).astype(np.float32)

    def ours(arrays, activation):
        call = problem.but(activation=activation).call
        return with_slopes(lambda residual: call(arrays | {"residual": residual})[0], arrays["residual"])

    results = jax.jit(lambda arrays: {name: ours(arrays, name) for name in FUSED})(arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        stock = jax.jit(lambda z: {name: with_slopes(getattr(jax.nn, name), z) for name in FUSED})(z)
    for name in FUSED:
        for part, result, expected in zip(("alone", "value", "slope"), results[name], stock[name]):
            reference.assert_close(result, expected, size=1, name=f"{name}, {part}")


@pytest.mark.parametrize("implementation", forced("cudnn"))
def test_relu_after_a_bias_keeps_nan(implementation):
    """The commonest fusion, and one in which a hardware maximum would turn NaN into zero."""
    problem = Conv(
        (4, 8), (1, 1), (8, 8), "float16", bias=True, activation="relu", implementation=implementation
    )
    arrays = problem.arrays()
    arrays["x"][1, 0, :3, 0] = SPECIAL[:3]
    y, _ = jax.jit(problem.call)(arrays)
    reference.assert_close(y, np.maximum(problem.pre_activation(arrays), 0), terms=8)


@pytest.mark.parametrize("implementation", forced("cudnn", "cuda"))
def test_a_value_that_is_not_finite_spoils_its_own_channel_and_no_other(implementation):
    x = Norm((64, 8), "float16").arrays()["x"]
    x[5, :3] = SPECIAL[:3]
    y, _, var = jax.jit(lambda x: jcc.batch_norm(x, activation="relu", implementation=implementation))(x)
    y, var = reference.f64(y), reference.f64(var)
    assert np.isnan(y[:, :3]).all()
    assert not np.isfinite(var[:3]).any()
    reference.assert_close(y[:, 3:], reference.BatchNorm(x[:, 3:], activation="relu").y, dtype="float16")
