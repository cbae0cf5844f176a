"""The reference itself, against definitions and finite differences, and a comparison that can fail."""

import jax
import numpy as np
import pytest
from support import reference


def derivative(function, at, direction, step=1e-6):
    return (function(at + step * direction) - function(at - step * direction)) / (2 * step)


def test_convolution_is_a_correlation():
    x, kernel = np.array([1.0, 2, 4]).reshape(1, 3, 1), np.array([1.0, 10]).reshape(2, 1, 1)
    assert reference.conv(x, kernel, padding=[(1, 0)]).ravel().tolist() == [10, 21, 42]


@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER", "VALID", ((3, -1), (0, 2))])
def test_convolution_equals_lax_and_its_gradients_are_its_adjoints(padding, x64):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 4, 8, 7)), rng.normal(size=(6, 2, 3, 2))
    geometry = dict(strides=(2, 1), padding=padding, dilation=(1, 3), groups=2, channels_first=True)
    y = reference.conv(x, kernel, **geometry)
    with jax.default_device(jax.devices("cpu")[0]):
        stock = jax.lax.conv_general_dilated(x, kernel, (2, 1), padding, None, (1, 3), feature_group_count=2)
    reference.assert_close(stock, y, terms=12)
    dy = rng.normal(size=y.shape)
    dx = reference.conv_backward_data(dy, kernel, x.shape, **geometry)
    dkernel = reference.conv_backward_filter(x, dy, kernel.shape, **geometry)
    np.testing.assert_allclose([np.vdot(x, dx), np.vdot(kernel, dkernel)], np.vdot(y, dy), rtol=1e-10)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS[1:])
def test_activations_equal_jax_nn(activation, x64):
    z = np.linspace(-8, 8, 40)
    reference.assert_close(jax.jit(getattr(jax.nn, activation))(z), reference.activate(activation, z))
    expected = derivative(lambda z: reference.activate(activation, z), z, 1)
    np.testing.assert_allclose(reference.slope(activation, z), expected, atol=1e-7)


@pytest.mark.parametrize("given", [(), ("mean", "var")])
def test_batch_norm_gradients_equal_finite_differences(given):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(5, 3, 4)) for name in ("x", "residual")}
    arrays |= {name: rng.uniform(0.5, 2, 3) for name in ("scale", "bias", *given)}
    settings = dict(activation="silu", mask=rng.random((5, 1, 4)) < 0.6, channels_first=True)
    dy = rng.normal(size=(5, 3, 4))
    for name, gradient in reference.BatchNorm(**arrays, **settings).gradients(dy).items():

        def loss(value, name=name):
            return np.vdot(reference.BatchNorm(**arrays | {name: value}, **settings).y, dy)

        direction = rng.normal(size=gradient.shape)
        assert np.vdot(gradient, direction) == pytest.approx(derivative(loss, arrays[name], direction))


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.05), ("float16", 0.006), ("float32", 2e-5)])
def test_comparison_rejects_one_wrong_element(dtype, error):
    expected = np.ones(100)
    reference.assert_close(expected, expected, dtype=dtype, terms=100)
    for wrong in (1 + error, np.nan):
        with pytest.raises(AssertionError):
            reference.assert_close(np.append(expected[1:], wrong), expected, dtype=dtype, terms=100)
