"""conv_general_dilated against lax's, and the passes that it makes of lax's forms."""

import inspect
import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.programs import (
    NHWC,
    assert_rerouted,
    assert_trees_close,
    call_names,
    call_problems,
    cuda_text,
    no_tf32,  # noqa: F401
    on_cpu,
    random,
    with_gradients,
)

import jax_cudnn_conv as jcc

NCHW = ("NCHW", "OIHW", "NCHW")
LAYOUTS = {"NHWC": NHWC, "NCHW": NCHW, "OHWI": ("NHWC", "OHWI", "NHWC"), "HWOI": ("NHWC", "HWOI", "NHWC")}


def laid_out(spec, **sizes):
    return random(*(sizes[letter] for letter in spec))


def random_problem(seed):
    """Operands and keywords, with any layout, grouping, strides, dilations and padding."""
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    if seed % 3:  # Layouts that the two operands share are those of gradients, and rare by chance.
        specs[1] = specs[0] if seed % 3 == 1 else (specs[2][1], specs[2][0], *specs[2][2:])
    strides, lhs_dilation, rhs_dilation = (rng.integers(1, rng.choice([2, 4]), rank) for _ in range(3))
    feature_groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 3)][rng.integers(4)]
    batch, inputs, outputs = rng.integers(1, 4, 3)
    size, window, before = rng.integers(2, 6, rank), rng.integers(1, 4, rank), rng.integers(-1, 5, rank)
    shortfall = rhs_dilation * (window - 1) - lhs_dilation * (size - 1) - before
    after = np.maximum(rng.integers(-1, 5, rank), shortfall)
    lhs_shape = np.array([batch * batch_groups, inputs * feature_groups, *size])
    rhs_shape = np.array([outputs * batch_groups * feature_groups, inputs, *window])
    operands = [random(*shape[np.argsort(spec)]) for shape, spec in zip((lhs_shape, rhs_shape), specs)]
    return operands, {
        "window_strides": strides.tolist(),
        "padding": list(zip(before, after)),
        "lhs_dilation": lhs_dilation.tolist(),
        "rhs_dilation": rhs_dilation.tolist(),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }


def padded_first(lhs, rhs, padding, lhs_dilation, **keywords):
    """lax's values, by a route that is safe: XLA's CPU convolution can read out of bounds when it crops."""
    widths = [(0, 0, 0)] * lhs.ndim
    for axis, pair, step in zip(keywords["dimension_numbers"].lhs_spec[2:], padding, lhs_dilation):
        widths[axis] = (*pair, step - 1)
    return lax.conv_general_dilated(lax.pad(lhs, np.float32(0), widths), rhs, padding="VALID", **keywords)


def test_signature_is_laxs():
    def parameters(f):
        return [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]

    assert parameters(jcc.conv_general_dilated) == parameters(lax.conv_general_dilated)


@pytest.mark.parametrize("seed", range(12))
def test_any_problem_and_laxs_gradients_of_it(seed):
    operands, keywords = random_problem(seed)
    step = with_gradients(partial(lax.conv_general_dilated, **keywords))
    ours = with_gradients(partial(jcc.conv_general_dilated, **keywords))
    expected = on_cpu(with_gradients(partial(padded_first, **keywords)), *operands)
    assert_trees_close(jax.jit(jcc.accelerate(step) if seed % 2 else ours)(*operands), expected)
    assert "conv_general_dilated" not in str(jax.make_jaxpr(jcc.accelerate(step))(*operands))


@pytest.mark.parametrize("padding", ["SAME", "same_lower", "VALID"])
def test_eager_call_with_string_padding_and_numpy_integers(padding):
    def run(conv, x, w):
        return conv(x, w, np.array([2]), padding, feature_group_count=np.int64(2))

    x, w = random(2, 4, 8), random(6, 2, 3)
    expected = on_cpu(partial(run, lax.conv_general_dilated), x, w)
    assert_trees_close(run(jcc.conv_general_dilated, x, w), expected)


def test_forward_mode():
    def tangent(conv, x, w):
        return jax.jvp(lambda x, w: conv(x, w, (1,), [(2, 1)], (2,)), (x, w), (x**2, w**2))

    x, w = random(2, 3, 5), random(4, 3, 3)
    expected = on_cpu(partial(tangent, lax.conv_general_dilated), x, w)
    assert_trees_close(jax.jit(partial(tangent, jcc.conv_general_dilated))(x, w), expected)


LEFT_TO_LAX = {
    "of int32": (np.int32, 1, None),
    "of int8": (np.int8, 1, np.int32),
    "of complex64": (np.complex64, 1, None),
    "in 0 spatial dimensions": (np.float32, 0, None),
    "in 4 spatial dimensions": (np.float32, 4, None),
    "from float16 to bfloat16": (np.float16, 1, jnp.bfloat16),
}


@pytest.mark.parametrize("reason", LEFT_TO_LAX)
def test_what_the_passes_lack_is_left_to_lax(reason):
    dtype, rank, preferred = LEFT_TO_LAX[reason]
    x, w = (3 * random(2, 3, *[3] * rank)).astype(dtype), (3 * random(4, 3, *[2] * rank)).astype(dtype)

    def run(conv, x, w):
        return conv(x, w, (1,) * rank, [(0, 1)] * rank, preferred_element_type=preferred)

    ours, theirs = partial(run, jcc.conv_general_dilated), partial(run, lax.conv_general_dilated)
    assert str(jax.make_jaxpr(ours)(x, w)) == str(jax.make_jaxpr(theirs)(x, w))
    with jcc.options(implementation="cudnn"), pytest.raises(jcc.UnsupportedError, match=reason):
        ours(x, w)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_wider_preferred_type_keeps_every_digit(dtype):
    x, w = random(2, 5, 5, 8).astype(dtype), random(3, 3, 8, 8).astype(dtype)

    def run(conv, x, w, preferred=jnp.float32):
        return conv(x, w, (1, 1), [(1, 1)] * 2, (2, 2), None, NHWC, preferred_element_type=preferred)

    expected = on_cpu(partial(run, lax.conv_general_dilated), x.astype(np.float32), w.astype(np.float32))
    assert_trees_close(jax.jit(partial(run, jcc.conv_general_dilated))(x, w), expected)
    assert_rerouted(partial(run, jcc.conv_general_dilated), x, w)


@pytest.mark.parametrize(
    ("x", "w"),
    [((0, 3, 5), (4, 3, 2)), ((2, 0, 5), (4, 0, 2)), ((2, 3, 1), (4, 3, 2))],
    ids=["batch", "channels", "result"],
)
def test_empty_operands_and_results(x, w):
    def step(conv):
        return with_gradients(lambda x, w: conv(x, w, (1,), "VALID"))

    operands = random(*x), random(*w)
    expected = on_cpu(step(lax.conv_general_dilated), *operands)
    assert_trees_close(jax.jit(step(jcc.conv_general_dilated))(*operands), expected)


def test_weak_operands_give_a_weak_result():
    def run(conv):
        return conv(jnp.full((1, 1, 4), 1.0), jnp.full((1, 1, 2), 2.0), (1,), "VALID")

    ours, theirs = (jax.eval_shape(partial(run, m.conv_general_dilated)) for m in (jcc, lax))
    assert ours.weak_type and ours == theirs


@pytest.mark.parametrize(
    "change",
    [
        {"rhs": random(4, 2, 3)},
        {"rhs": random(4, 3, 3, 3)},
        {"rhs": random(4, 3, 3).astype(np.float16)},
        {"window_strides": (1, 1)},
        {"padding": [1]},
        {"padding": "FULL"},
        {"padding": [(-9, 0)]},
        {"lhs_dilation": (2,)},
        {"feature_group_count": 2},
        {"batch_group_count": 0},
        {"dimension_numbers": ("NCW", "OIH", "NCW")},
        {"precision": "best"},
        {"preferred_element_type": jnp.int8},
    ],
    ids=lambda change: next(iter(change)),
)
def test_errors_are_laxs(change):
    arguments = {"lhs": random(2, 3, 5), "rhs": random(4, 3, 3), "window_strides": (1,), "padding": "SAME"}
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        lax.conv_general_dilated(**arguments | change)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        jcc.conv_general_dilated(**arguments | change)


SAME = [(1, 1)] * 2
# Strides, padding, input dilation, kernel dilation, groups.
LAYERS = {
    "dense": ((1, 1), SAME, None, None, 1),
    "strided": ((2, 2), SAME, None, None, 1),
    "strided with an unread edge": ((2, 2), "VALID", None, None, 1),
    "dilated": ((1, 1), "SAME", None, (2, 3), 1),
    "grouped": ((2, 1), "SAME", None, None, 2),
    "depthwise": ((1, 1), SAME, None, None, 16),
    "transposed": ((1, 1), [(2, 1)] * 2, (2, 2), None, 1),
    "grouped transposed": ((1, 1), [(1, 2)] * 2, (2, 2), None, 2),
    "strided transposed": ((3, 1), SAME, (2, 2), None, 1),
}


def layer(name, layout):
    """A stock lax layer, its operands, and the route that has all its passes."""
    strides, padding, lhs_dilation, rhs_dilation, groups = LAYERS[name]
    x = laid_out(layout[0], N=5, H=12, W=10, C=16)
    w = laid_out(layout[1], H=3, W=3, I=16 // groups, O=32)

    def f(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, lhs_dilation, rhs_dilation, layout, groups)

    return f, (x, w), "cuda" if groups == 16 else "cudnn"


def moved_activations(text):
    """The transposes and reversals of arrays that have the batch's size, 5, on an axis."""
    return re.findall(r"stablehlo\.(transpose|reverse) .*tensor<(?:\d+x)*5x", text)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *itertools.product(LAYERS, ["NHWC", "NCHW"]),
        *itertools.product(["dense", "grouped", "transposed"], ["OHWI", "HWOI"]),
    ],
)
def test_gradients_run_the_same_passes_in_either_order(name, layout):
    f, operands, route = layer(name, LAYOUTS[layout])
    inside = cuda_text(with_gradients(jcc.accelerate(f)), *operands, implementation=route)
    outside = cuda_text(jcc.accelerate(with_gradients(f)), *operands, implementation=route)
    assert [call.split("_")[-1] for call in call_names(outside)] == ["dgrad", "fprop", "wgrad"]
    assert call_problems(outside) == call_problems(inside)
    if layout == "NCHW":  # To channels last and back, which XLA cancels between layers.
        assert set(moved_activations(outside)) == {"transpose"}
    else:
        assert moved_activations(outside) == []


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "OHWI"])
@pytest.mark.parametrize(("name", "op"), [("dense", "fprop"), ("strided", "fprop"), ("transposed", "dgrad")])
def test_forward_pass_of_the_common_layouts(name, op, layout):
    f, operands, route = layer(name, LAYOUTS[layout])
    assert call_names(cuda_text(jcc.accelerate(f), *operands, implementation=route)) == [f"cudnn_conv_{op}"]


@pytest.mark.parametrize("layout", [("CHWN", "IHWO", "CHWN"), ("CNHW", "OIHW", "CNHW")], ids=str)
def test_forward_convolution_laid_out_like_a_gradient(layout):
    x, w = laid_out(layout[0], N=8, H=12, W=10, C=8), laid_out(layout[1], H=3, W=3, I=8, O=8)

    def f(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=layout)

    assert_trees_close(jax.jit(jcc.accelerate(f))(x, w), on_cpu(f, x, w))
    x = laid_out(layout[0], N=8, H=32, W=32, C=8)
    assert call_names(cuda_text(jcc.accelerate(f), x, w, implementation="cudnn")) == ["cudnn_conv_fprop"]


@pytest.mark.parametrize("name", ["grouped", "transposed"])
def test_gradient_of_a_filter_gradient_runs_the_layers_own_passes(name):
    f, operands, route = layer(name, NHWC)
    first = with_gradients(f)
    second = jcc.accelerate(with_gradients(lambda x, w: first(x, w / 16)[1][1] / 64))
    problems = call_problems(cuda_text(jcc.accelerate(first), *operands, implementation=route))
    assert call_problems(cuda_text(second, *operands, implementation=route)) == problems
    assert_trees_close(jax.jit(second)(*operands), on_cpu(second.__wrapped__, *operands))
