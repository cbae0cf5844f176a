"""A Gram layer or a norm whose way back begins in the dgrad of a depthwise or 1x1 convolution after it."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.nn import relu, relu6, silu
from support.fusing import (
    AROUND,
    assert_as_accurate_fused,
    assert_fuses_in_half,
    assert_fuses_on_shards,
    assert_same_widened,
    chains,
    gradient,
    max_pool,
    standardise,
)
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc

ARGS = random(4, 8, 4, 8), random(3, 3, 8, 32) / 3, 1 + random(32) / 4


def norm(z, v):
    wide = v[: z.shape[-1]].astype("float32")
    return (standardise(z.astype("float32")) * wide + (wide - 1)).astype(z.dtype)


def widen(x, w, v):
    return norm(conv(x, w[:1, :1]), v)


def narrow(x, w, v):
    return norm(conv(x, w[1:2, 1:2].swapaxes(2, 3)), v)


def depthwise(x, w, v, stride=1):
    layout = "NHWC", "HWIO", "NHWC"
    z = lax.conv_general_dilated(x, w[:, :, :1], (stride, stride), "SAME", None, None, layout, x.shape[-1])
    return norm(z, v)


def bottlenecks(x, w, v):
    y = relu(widen(x, w, v))
    for _ in range(2):
        y = relu(widen(relu(narrow(y, w, v)), w, v) + y)
    return y


def bottleneck(x, w, v):
    y = relu(widen(x, w, v) + jnp.tile(x, 4))
    return widen(relu(narrow(y, w, v)), w, v) + y


def inverted(x, w, v):
    return relu6(depthwise(relu6(widen(x, w, v)), w, v))


def gated(x, w, v):
    y = silu(depthwise(silu(widen(x, w, v)), w, v, 2))
    return y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) * v)


def after_a_stem(x, w, v):
    return relu(depthwise(silu(norm(conv(x, w), v)), w, v))


def also_returned(x, w, v):
    y = relu(widen(x, w, v))
    return narrow(y, w, v), y


def makes_the_kernel(x, w, v):
    y = relu(widen(x, w, v))
    return narrow(y, w * jnp.square(y).mean(), v)


def with_a_skip(x, w, v):
    y = silu(widen(x, w, v))
    return depthwise(y, w, v) * y


NETWORKS = {
    "bottlenecks": (
        bottlenecks,
        [
            "conv, batch norm, relu, conv, batch norm, relu",
            "conv, batch norm, residual, relu, conv, batch norm, relu",
            "conv, batch norm, residual, relu",
        ],
    ),
    "inverted": (inverted, ["conv, batch norm, relu6, conv, batch norm, relu6"]),
    "gated": (gated, ["conv, batch norm, silu, conv, batch norm, silu, gate"]),
    "after a stem": (after_a_stem, ["conv", "batch norm, silu, conv, batch norm, relu"]),
    "also returned": (also_returned, ["conv, batch norm, relu", "conv, batch norm"]),
    "makes the kernel": (makes_the_kernel, ["conv, batch norm, relu", "conv, batch norm"]),
    "a skip around the depthwise layer": (with_a_skip, ["conv, batch norm, silu", "conv, batch norm"]),
    "silu before 1x1": (
        lambda x, w, v: narrow(silu(widen(x, w, v)), w, v),
        ["conv, batch norm, silu", "conv, batch norm"],
    ),
    "before a pool": (
        lambda x, w, v: max_pool(inverted(x, w, v)),
        ["conv, batch norm, relu6", "conv, batch norm, relu6, max pool"],
    ),
}
FUSED = [bottlenecks, inverted, gated, after_a_stem]


@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_gradients(name, at_any_size):
    f, expected = NETWORKS[name]
    assert_fuses_in_half(f, *ARGS, expected=expected)


@pytest.mark.parametrize("f", [bottleneck, pytest.param(gated, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", AROUND)
def test_transformations(name, f, at_any_size):
    assert_same_widened(f, ARGS, AROUND[name])


@pytest.mark.slow
@pytest.mark.parametrize("f", [bottleneck, gated, after_a_stem])
@pytest.mark.parametrize(
    ("style", "spec"), [("auto", P("data")), ("auto", P(None, "data")), ("explicit", P("data"))]
)
def test_sharding(style, spec, f, at_any_size):
    assert_fuses_on_shards(f, ARGS, style, [spec, P(), P()])


def large_arguments():
    """Just enough for a Gram layer."""
    arrays = random(8, 90, 92, 64), random(3, 3, 64, 256) / 8, 1 + random(256) / 4
    return [array.astype(jnp.bfloat16) for array in arrays]


@pytest.mark.parametrize(
    ("gpu", "f", "joined"),
    [
        ("H100", bottlenecks, True),
        ("A100", bottlenecks, True),
        ("T4", bottlenecks, False),
        ("A100", gated, True),
    ],
)
def test_the_1x1_kernel_needs_sm80(gpu, f, joined, plan_for):
    plan_for(gpu)
    jaxpr = jax.make_jaxpr(gradient(jcc.fuse(f)))(*large_arguments())
    assert ("SummingDgrad" in str(jaxpr) or "PrologueFprop" in str(jaxpr)) == joined


@pytest.mark.ampere
@pytest.mark.parametrize("f", FUSED)
def test_the_kernels_are_as_accurate_as_the_plain_model(f):
    args = large_arguments()
    assert any(links.count("batch norm") == 2 for links in chains(jcc.fuse(f), *args))
    assert_as_accurate_fused(f, *args)
