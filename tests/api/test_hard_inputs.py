"""Inputs that broke other libraries. The huge ones, and those about devices, have files of their own."""

import jax
import numpy as np
import pytest
from support import reference
from support.norm_problems import Norm
from support.problems import Conv
from support.reference import f64
from support.routes import forced, over_routes

import jax_cudnn_conv as jcc

UPSAMPLING = Conv((8, 8), (4, 4), (8, 8), strides=2, padding=1, transposed=True)


@over_routes(
    "hard",
    {
        "stride-with-dilation": Conv(
            (16,), (3,), (4, 16), "bfloat16", strides=2, dilation=2, padding="SAME", channels_first=True
        ),
        "transposed-2-groups": UPSAMPLING.but(groups=2),
        "transposed-8-groups": UPSAMPLING.but(groups=8),
        "35-channels-first": Norm((160, 35, 48, 24), "float16", channels_first=True, given=True),
        "batch-of-65536": Norm((65536, 1, 1, 1), given=True),
        "float32-parameters": Norm(dtype="float16", parameter_dtype="float32"),
        "float16-parameters": Norm(dtype="float16", parameter_dtype="float16"),
    },
)
def test_values_and_gradients(problem):
    problem.check()


@pytest.mark.parametrize("implementation", forced("cudnn"))
def test_output_padding_uncovers_what_padding_cropped(implementation):
    x, kernel = np.float32([1, 2]).reshape(1, 2, 1), np.float32([1, 2, 3]).reshape(3, 1, 1)
    y = jcc.conv_transpose(x, kernel, strides=2, padding=1, output_padding=1, implementation=implementation)
    np.testing.assert_array_equal(y, [[[2], [5], [4], [6]]])


@pytest.mark.parametrize("implementation", forced("cudnn"))
def test_highest_precision_keeps_the_bits_that_tf32_drops(implementation):
    x, identity = np.full((8, 16, 16, 64), 1 + 2**-12, np.float32), np.eye(64, dtype=np.float32)[None, None]
    problem = Conv(precision="highest", implementation=implementation)
    results = jax.jit(problem.results)({"x": x, "kernel": identity}, x)
    np.testing.assert_array_equal(results["y"], x)
    np.testing.assert_array_equal(results["dx"], x)


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("masked", [False, True])
def test_a_large_mean_does_not_swallow_the_variance(masked, implementation):
    x = reference.normal(np.random.default_rng(0), (8, 64, 64, 4), mean=1e4, deviation=0.1)
    mask = None
    if masked:  # Padding first, so that a shift taken from the first row is of no use.
        mask = np.arange(8).reshape(8, 1, 1, 1) > 0
        x[0] = 0
    y, mean, var = jax.jit(lambda x: jcc.batch_norm(x, mask=mask, implementation=implementation))(x)
    expected = reference.BatchNorm(x, mask=mask)
    reference.assert_close(mean, expected.mean)
    np.testing.assert_allclose(var, expected.var, rtol=0.01)
    np.testing.assert_allclose(f64(y)[1:].std((0, 1, 2)), 1, rtol=0.01)


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("inplace", [False, True])
def test_one_value_per_channel_gives_the_bias(inplace, implementation):
    problem = Norm((1, 1, 1, 8), inplace=inplace, implementation=implementation)
    arrays = problem.arrays()
    results = jax.jit(problem.results)(arrays, np.ones(problem.shape, np.float32))
    reference.assert_close(results["y"].ravel(), arrays["bias"])
    reference.assert_close(results["mean"], arrays["x"].ravel())
    np.testing.assert_array_equal(results["var"], 0)
    np.testing.assert_array_equal(results["dbias"], 1)
    reference.assert_close(results["dscale"], np.zeros(8), size=1)
    reference.assert_close(results["dx"], np.zeros(problem.shape), size=problem.eps**-0.5)


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("mode", [{}, {"inplace": True}, {"given": True}], ids=str)
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(mode, implementation):
    problem = Norm((0, 4, 4, 3), implementation=implementation, **mode)
    arrays = problem.arrays()
    results = jax.jit(problem.results)(arrays, arrays["x"])
    assert results["y"].shape == results["dx"].shape == (0, 4, 4, 3)
    for name in ("mean", "var", "dscale", "dbias"):
        np.testing.assert_array_equal(results[name], arrays.get(name, 0), err_msg=name)
