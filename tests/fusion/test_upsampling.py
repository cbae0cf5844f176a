"""Upsampling and the convolution after it are as accurate together as apart, also where taps cancel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_as_accurate_fused,
    assert_fuses,
    assert_fuses_on_shards,
    assert_same_widened,
    gradient,
    in_groups,
    max_pool,
    passes,
    standardise,
    upsample,
)
from support.programs import NHWC, call_names, cuda_text, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv
from support.widening import in_half

import jax_cudnn_conv as jcc


def layer(x, w):
    return conv(upsample(x), w)


NARROW, WIDE = 16, 320  # On a GPU our kernels take the first, and cuDNN the second.


@pytest.mark.parametrize("channels", [NARROW, WIDE])
def test_an_infinity_has_the_plain_programs_effect(channels):
    """It gives NaN where the taps on its copies differ in sign, or one is zero."""
    w = np.random.default_rng(0).choice([2**-6] * 5 + [-(2**-5), 0], (3, 3, channels, 8)).astype(jnp.bfloat16)
    x, dy = np.ones((2, 6, 6, channels), jnp.bfloat16), np.ones((2, 12, 12, 8), jnp.bfloat16)
    x[0, 2, 3, 1] = dy[1, 5, 5, 2] = np.inf

    def results(f):
        y, pullback = jax.vjp(lambda x: f(x, w), x)
        return [jnp.where(jnp.isfinite(v), 0, v).astype(np.float32) for v in (y, *pullback(dy))]

    np.testing.assert_equal(
        jax.device_get(jax.jit(lambda: results(jcc.fuse(layer)))()),
        jax.device_get(on_cpu(lambda: results(layer))),
    )


@pytest.mark.parametrize("channels", [NARROW, WIDE])
def test_it_transposes(channels):
    x, w, dy = in_half([random(2, 4, 4, channels), random(3, 3, channels, 8), random(2, 8, 8, 8)])

    def transposes(f):
        of_x = jax.linear_transpose(jax.jit(lambda x: f(x, w)), x)
        return *of_x(dy), *jax.linear_transpose(jax.jit(lambda w: f(x, w)), w)(dy)

    for got, want in zip(transposes(jcc.fuse(layer)), transposes(layer), strict=True):
        assert np.linalg.norm(np.float32(got - want)) < 0.01 * np.linalg.norm(np.float32(want))


@pytest.mark.parametrize("channels", [1, WIDE])
def test_taps_that_cancel_on_a_flat_image(channels):
    x, w = np.full((2, 8, 8, channels), 256, jnp.bfloat16), np.zeros((3, 3, channels, 1), jnp.bfloat16)
    w[1, :, 0, 0] = [1, 2**-8, -1]
    np.testing.assert_array_equal(np.float32(jax.jit(jcc.fuse(layer))(x, w))[:, :, 1:-1], 1)


@pytest.mark.parametrize(("channels", "size"), [(NARROW, 3), (WIDE, 3), (NARROW, 5)])
@pytest.mark.parametrize("large", ["input", "cotangent"])
def test_filters_that_sum_to_zero_on_a_large_mean(large, channels, size):
    w = random(size, size, channels, 16)
    x, dy = random(2, 16, 16, channels), random(2, 32, 32, 16)
    x, dy = (x + 50, dy - dy.mean((0, 1, 2))) if large == "input" else (x, dy + 50)
    args = [array.astype(jnp.bfloat16) for array in (x, w - w.mean((0, 1)), dy)]

    def results(f):
        def run(x, w, dy):
            y, pullback = jax.vjp(f, x, w)
            dx, dw = pullback(dy)
            return y[:, 1:-1, 1:-1], dx[:, 1:-1, 1:-1], dw  # No tap cancels at the border.

        return run

    exact = on_cpu(results(layer), *map(np.float32, args))
    for want, *found in zip(exact, jax.jit(results(jcc.fuse(layer)))(*args), on_cpu(results(layer), *args)):
        ours, plain = (np.linalg.norm(np.float32(got) - want) for got in found)
        assert ours <= 2 * plain


@pytest.mark.parametrize(
    ("factors", "size", "padding", "dilation"),
    [
        ((2, 2), 1, (0, 0), 1),
        ((3, 1), 3, (1, 1), 1),
        ((2, 4), 2, (0, 1), 1),
        ((2, 2), 3, (4, 0), 2),
        ((5, 5), 3, (1, 1), 1),
    ],
)
def test_windows(factors, size, padding, dilation):
    def f(x, w, v):
        x = jnp.repeat(jnp.repeat(x, factors[0], 1), factors[1], 2)
        return (
            lax.conv_general_dilated(x, w[:size, :size], (1, 1), [padding] * 2, None, [dilation] * 2, NHWC)
            + v
        )

    assert_fuses(f, X, KERNEL, VECTOR, expected=["upsampling, conv, bias"])
    assert_same_widened(f, (X, KERNEL, VECTOR))


@pytest.mark.parametrize(
    ("factors", "shape", "padding"),
    [((2, 2), (5, 5), (2, 2)), ((1, 2), (1, 3), (0, 0)), ((3, 1), (4, 2), (1, 0))],
)
def test_a_large_kernels_gradient_is_one_pass(factors, shape, padding):
    def f(x, w, v):
        x = jnp.repeat(jnp.repeat(x, factors[0], 1), factors[1], 2)
        return lax.conv_general_dilated(x, w, (1, 1), [padding] * 2, None, None, NHWC) + v

    args = X, random(*shape, 8, 8) / 8, VECTOR
    assert [found.name for found in passes(gradient(jcc.fuse(f)), *in_half(args))].count("wgrad") == 1
    assert_same_widened(f, args)


def block(x, w, v):
    return jax.nn.silu(layer(x, w) + v)


@pytest.mark.parametrize("name", AROUND)
def test_transformations(name):
    assert_same_widened(block, (X, KERNEL, VECTOR), AROUND[name])


@pytest.mark.parametrize(
    ("style", "spec"), [("auto", P("data")), ("auto", P(None, "data")), ("explicit", P("data"))]
)
def test_sharding(style, spec):
    assert_fuses_on_shards(block, (random(4, 8, 4, 8), KERNEL, VECTOR), style, [spec, P(), P()])


def test_split_channels():
    specs = [P(), P(None, None, None, "data"), P("data")]
    assert_fuses_on_shards(block, (X, KERNEL, VECTOR), "auto", specs, may_gather=True)


def before_a_block(x, w, v):
    y = layer(x, w) + v
    return y + conv(jax.nn.silu(in_groups(y)), w)


BEFORE_NORMS = {
    "a batch norm": (lambda x, w, v: jax.nn.relu(standardise(layer(x, w)) + v), True),
    "a norm and a pool": (lambda x, w, v: max_pool(jax.nn.relu(in_groups(layer(x, w) + v))), True),
    "a pre-activation block": (before_a_block, True),
    "an activation between": (lambda x, w, v: in_groups(jax.nn.relu(layer(x, w) + v)), False),
    "a residual between": (lambda x, w, v: in_groups(layer(x, w) + v + jnp.sin(upsample(x))), False),
    "a fixed norm": (lambda x, w, v: jax.nn.relu((layer(x, w) - v) * v), False),
}


@pytest.mark.parametrize("name", BEFORE_NORMS)
def test_the_sum_of_boxes_takes_a_norms_moments(name, at_any_size):
    f, is_measured = BEFORE_NORMS[name]
    for args in (X, KERNEL, VECTOR), in_half((X, KERNEL, VECTOR)):
        assert ("measured_box_sum" in call_names(cuda_text(jcc.fuse(f), *args))) == is_measured
    assert_same_widened(f, (X, KERNEL, VECTOR))


@pytest.mark.parametrize("name", AROUND)
def test_transformations_with_moments(name, at_any_size):
    assert_same_widened(before_a_block, (X, KERNEL, VECTOR), AROUND[name])


@pytest.mark.parametrize(
    ("style", "spec"), [("auto", P("data")), ("auto", P(None, "data")), ("explicit", P("data"))]
)
def test_sharding_with_moments(style, spec, at_any_size):
    assert_fuses_on_shards(before_a_block, (random(4, 8, 4, 8), KERNEL, VECTOR), style, [spec, P(), P()])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a batch norm", "a pre-activation block"])
def test_the_moments_are_taken_at_a_size_where_that_pays(name):
    f, _ = BEFORE_NORMS[name]
    args = in_half([random(5, 83, 90, 32), random(3, 3, 32, 32) / 16, 20 + random(32)])
    assert "measured_box_sum" in call_names(jax.jit(jcc.fuse(f)).lower(*args).as_text())
    assert_as_accurate_fused(f, *args)
