"""float32 on our 16-bit tensor-core kernels: where it is allowed, and that it is as accurate as TF32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import hard_data
from support.programs import call_names, cuda_text
from support.routes import all_passes, prefer_kernel

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import hardware
from jax_cudnn_conv._tuning import choice

X, KERNEL = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(64, 64, 64, 32), (3, 3, 32, 32)])
# An image's shape, a kernel's, and their geometry.
LAYERS = {
    "2d": ((3, 21, 26, 40), (3, 3, 40, 24), {"padding": 1}),
    "small images": ((7, 9, 9, 128), (3, 3, 128, 144), {"padding": 1}),
    "3d": ((2, 6, 9, 11, 16), (3, 3, 3, 16, 16), {"padding": 1}),
    "strided groups": ((2, 400, 64), (7, 32, 32), {"padding": 3, "strides": 2, "groups": 2}),
}


@pytest.fixture
def calls(plan_for):
    def of_layer(**settings):
        choice.forget_choices()
        return call_names(cuda_text(lambda x, w: jcc.conv(x, w, padding=1, **settings), X, KERNEL))

    plan_for("H200")
    yield of_layer
    choice.forget_choices()


@pytest.mark.parametrize("precision", [None, "high", "tensorfloat32"])
def test_it_is_the_default_where_xla_would_use_tf32(calls, precision):
    assert calls(precision=precision) == ["dense_fprop"]


def test_it_is_not_taken_where_more_is_asked_for(calls, monkeypatch):
    on_cudnn = ["cudnn_conv_fprop"]
    assert calls(precision="highest") == on_cudnn
    for name in ("highest", "float32", "F32_F32_F32"):
        with jax.default_matmul_precision(name):
            assert calls() == on_cudnn
    with pytest.raises(jcc.UnsupportedError, match="as precisely as TF32"):
        calls(precision="highest", implementation="cuda")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert calls() == on_cudnn


def test_the_comparison_rejects_one_scale_for_a_whole_image():
    x_shape, kernel_shape, geometry = LAYERS["2d"]
    x, w, dy = hard_data.draw("fill value", np.random.default_rng(0), x_shape, kernel_shape, geometry)
    hard_data.assert_as_accurate_as_tf32(hard_data.passes(x, w, dy, geometry), x, w, dy, geometry)
    flushed = (x * 2.0**-85).astype(np.float16).astype(np.float64) * 2.0**85
    with pytest.raises(AssertionError, match="off by"):
        hard_data.assert_as_accurate_as_tf32(hard_data.passes(flushed, w, dy, geometry), x, w, dy, geometry)


@pytest.mark.ampere
@pytest.mark.parametrize("kernel", ["halo", "wide"])
@pytest.mark.parametrize("layer", LAYERS)
def test_any_data_is_as_accurate_as_in_tf32_and_repeats(layer, kernel, monkeypatch):
    prefer_kernel(kernel, monkeypatch)
    x_shape, kernel_shape, geometry = LAYERS[layer]
    run, rng = jax.jit(all_passes(geometry)), np.random.default_rng(0)
    for kind in hard_data.KINDS:
        operands = hard_data.draw(kind, rng, x_shape, kernel_shape, geometry)
        results = run(*operands)
        hard_data.assert_as_accurate_as_tf32(results, *operands, geometry, kind)
        for result, again in zip(results, run(*operands)):
            np.testing.assert_array_equal(result, again)


@pytest.mark.ampere
@pytest.mark.parametrize("channels", [32, 128])
def test_a_masked_fill_value_does_no_harm_through_fused_layers(channels, plan_for):
    """The slow way goes through the prologue too, and leads into the epilogue."""
    gpu, geometry = hardware.gpu(), {"padding": 1}
    plan_for(dataclasses.replace(gpu, l2_cache=0, flops=gpu.flops._replace(tf32=1e6)))
    shapes = (2, 24, 30, channels), (3, 3, channels, channels)
    x, w, dy = hard_data.draw("fill value", np.random.default_rng(0), *shapes, geometry)

    def block(x, w):
        # With a second use x must be stored, so the activation becomes a prologue.
        return jcc.conv(jax.nn.leaky_relu(x, 0.5), w, **geometry), x.sum()

    def run(x, w, dy):
        y, pullback, _ = jax.vjp(jcc.fuse(block), x, w, has_aux=True)
        dx, dw = pullback(dy)
        return y, dx * jnp.where(x >= 0, 1, 2), dw

    assert "prologue_wgrad" in call_names(jax.jit(run).lower(x, w, dy).as_text())
    hard_data.assert_as_accurate_as_tf32(jax.jit(run)(x, w, dy), np.where(x >= 0, x, x / 2), w, dy, geometry)
