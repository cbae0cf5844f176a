"""Our kernels for windows round float32 weights as they load them, so no cast of those is left."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.fusing import AROUND, VECTOR, X, max_pool, results_and_gradients, standardise
from support.meshes import make_mesh, place
from support.programs import call_problems, cuda_text, random
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc
from jax_cudnn_conv._accelerate.matching import kernel_casts
from jax_cudnn_conv._base.jax_internals import all_equations

WINDOW, DEPTHWISE, POINTWISE = random(3, 3, 8, 8) / 8, random(3, 3, 1, 8) / 3, random(1, 1, 8, 8) / 3


def layer(x, w):
    return conv(x, w, groups=x.shape[-1] // w.shape[-2])


def over_channels(x):
    return standardise(x, -1)


BLOCKS = {
    "alone": lambda x, w, v: layer(x, w),
    "epilogue": lambda x, w, v: jax.nn.relu(layer(x, w) + v),
    "norm": lambda x, w, v: jax.nn.relu(standardise(layer(x, w)) * v),
    "fixed norm": lambda x, w, v: jax.nn.relu((layer(x, w) - v) * jax.lax.rsqrt(v * v + 1)),
    "prologue": lambda x, w, v: layer(jax.nn.relu(standardise(layer(x, w)) * v), w),
    "pool": lambda x, w, v: max_pool(jax.nn.relu(layer(x, w) + v)),
    "link": lambda x, w, v: (lambda z: z + jnp.sin(v * z) ** 2)(layer(x, w) + v),
    "skip": lambda x, w, v: layer(layer(x, w) + v, w) + x,
    "channel norm": lambda x, w, v: over_channels(layer(x, w)) * v,
}


def mixed(block, dtype="bfloat16"):
    return jcc.fuse(BLOCKS[block], dtype=dtype)


def weight_types(f, *args):
    """Of each pass that takes a kernel."""
    eqns = [eqn for eqn in all_equations(jax.make_jaxpr(f)(*args).jaxpr) if "pass_" in eqn.params]
    operands = [eqn.params["pass_"].named(eqn.invars) for eqn in eqns]
    return {str(named["w"].aval.dtype) for named in operands if "w" in named}


@pytest.fixture
def assert_as_if_cast_first(at_any_size, monkeypatch):
    def run(f, args):
        options = {"xla_allow_excess_precision": False}
        with jcc.options(search="heuristic"):
            return jax.jit(f).lower(*args).compile(options)(*args)

    def check(make, *args):
        assert weight_types(make(), *args) >= {"float32"}
        results = run(make(), args)
        monkeypatch.setattr(kernel_casts, "_rounds_its_kernel", lambda layer: False)
        assert weight_types(make(), *args).isdisjoint({"float32"})
        jax.tree.map(assert_equal, results, run(make(), args))

    return check


def assert_equal(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("w", [WINDOW, DEPTHWISE], ids=["dense", "depthwise"])
@pytest.mark.parametrize("block", BLOCKS)
def test_results_and_gradients_keep_every_bit(block, w, assert_as_if_cast_first):
    assert_as_if_cast_first(lambda: results_and_gradients(mixed(block)), X, w, VECTOR)


@pytest.mark.parametrize("around", ["jvp", "second order", "checkpoint", "ensemble"])
def test_transformations(around, assert_as_if_cast_first):
    assert_as_if_cast_first(lambda: AROUND[around](jax.jit(mixed("epilogue"))), X, WINDOW, VECTOR)


@pytest.mark.ampere
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("channels", [24, 64, 256])
def test_narrow_and_wide_kernels_round_as_a_cast_does(channels, dtype, assert_as_if_cast_first):
    args = random(4, 12, 12, channels), random(3, 3, channels, channels) / channels, random(channels)
    assert_as_if_cast_first(lambda: results_and_gradients(mixed("epilogue", dtype)), *args)


@pytest.mark.parametrize("w", [WINDOW, DEPTHWISE], ids=["dense", "depthwise"])
def test_no_cast_of_the_kernel_is_left(w, at_any_size):
    text = cuda_text(mixed("epilogue"), X, w, VECTOR)
    kernel = "x".join(map(str, w.shape))
    assert f"{kernel}xf32" in text and f"{kernel}xbf16" not in text


def test_a_product_gets_its_kernel_rounded(at_any_size):
    assert weight_types(mixed("epilogue"), X, POINTWISE, VECTOR) == {"bfloat16"}


def test_a_plan_that_cannot_round_gets_a_cast(at_any_size):
    """Only the strips take a depthwise layer with a residual."""
    x = X.astype(jnp.bfloat16)
    f = jcc.fuse(lambda x, w: jax.nn.relu(layer(x, w.astype(x.dtype)) + x))
    assert weight_types(f, x, DEPTHWISE) == {"float32"}
    (call,) = call_problems(cuda_text(f, x, DEPTHWISE))
    assert "strips" in call and "3x3x1x8xbf16" in call


def test_devices_gather_the_half_type(at_any_size):
    mesh = make_mesh("auto", data=4)
    args = place(mesh, [X, WINDOW, VECTOR], [P(), P(None, None, None, "data"), P()])
    assert weight_types(mixed("epilogue"), *args) == {"bfloat16"}
