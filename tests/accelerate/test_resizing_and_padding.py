"""Resizing and padding: what becomes a pass or joins a layer, and what only looks as if it could."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import relu
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_as_accurate_fused,
    assert_fuses,
    assert_fuses_on_shards,
    assert_same_widened,
    chains,
    passes,
    standardise,
    upsample,
)
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv
from support.widening import in_half

import jax_cudnn_conv as jcc
from jax_cudnn_conv._base.jax_internals import all_equations

ARGS = X, KERNEL, VECTOR


def primitives(f, *args):
    """Those that work on arrays as large as X."""
    eqns = all_equations(jax.make_jaxpr(f)(*args).jaxpr)
    return {eqn.primitive.name for eqn in eqns if any(v.aval.size >= X.size for v in eqn.outvars)}


def resize(x, size=None, method="bilinear"):
    size = size or (2 * x.shape[1], 2 * x.shape[2])
    return jax.image.resize(x, (len(x), *size, x.shape[-1]), method)


def aligning_corners(x, size=(11, 9)):
    scale = jnp.array([(new - 1) / (old - 1) for new, old in zip(size, x.shape[1:])])
    shape = (len(x), *size, x.shape[-1])
    return jax.image.scale_and_translate(x, shape, (1, 2), scale, (1 - scale) / 2, "linear", antialias=False)


def channels_first(x, w, v):
    y = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")
    return jax.image.resize(y, (3, 8, 9, 10), "bilinear")


def pad(x, mode="constant", widths=((2, 1), (1, 3)), **keywords):
    return jnp.pad(x, [(0, 0), *widths, (0, 0)], mode, **keywords)


RESIZES = {
    "bilinear": lambda x, w, v: resize(x),
    "aligned corners": lambda x, w, v: aligning_corners(x),
    "shrinking": lambda x, w, v: resize(x, (4, 3)),
    "cubic": lambda x, w, v: resize(x, (7, 9), "cubic"),
    "trilinear": lambda x, w, v: resize(x.reshape(1, 3, 6, 4, 8), (5, 12, 7), "trilinear"),
    "beyond the edges": lambda x, w, v: jax.image.scale_and_translate(
        x, X.shape, (1, 2), np.array([1.5, 0.7]), np.array([2.2, -0.4]), "linear"
    ),
    "channels first": channels_first,
}


@pytest.mark.parametrize("name", RESIZES)
def test_a_resize_is_one_pass(name):
    assert_fuses(RESIZES[name], *ARGS, expected=["resize"])


def test_a_large_factor_takes_one_axis_at_a_time():
    assert_fuses(lambda x: resize(x, (72, 48)), X, expected=["resize", "resize"])


NEARLY_RESIZES = {
    "learned weights": lambda x, w, v: jnp.einsum("nhwc,hk->nkwc", x, jnp.eye(6, 8) * v),
    "a table": lambda x, w, v: jnp.einsum("nhwc,hk->nkwc", x, np.eye(6, 7, dtype=np.float32)),
    "dense weights": lambda x, w, v: jnp.einsum("nhwc,hk->nkwc", x, jnp.arange(42.0).reshape(6, 7) / 99),
    "of the channels": lambda x, w, v: jax.image.resize(conv(x, w), (3, 6, 4, 12), "linear"),
}


@pytest.mark.parametrize("name", NEARLY_RESIZES)
def test_what_is_nearly_a_resize_stays(name):
    f = NEARLY_RESIZES[name]
    assert chains(jcc.fuse(f), *ARGS) == []
    assert_trees_close(jax.jit(jcc.fuse(f))(*ARGS), on_cpu(f, *ARGS))


def test_a_resize_that_stays_has_its_reason():
    left = jcc.explain(jcc.fuse(NEARLY_RESIZES["of the channels"]), *ARGS).left
    assert left == {("resize", "it spans samples or channels"): 1}


def test_a_nan_reaches_only_the_pixels_that_weigh_it():
    x = X.copy()
    x[0, 0, 1, 0] = np.nan
    reached = resize(np.isnan(x).astype(np.float32)) > 0
    np.testing.assert_array_equal(np.isnan(jax.jit(jcc.fuse(resize))(x)), reached)


def head(x, w, v):
    return conv(resize(x), w[:1, :1, :, :3]) + v[:3]


def convolved_sizes(f, *args):
    return [pass_.geometry.input_size for pass_ in passes(jcc.fuse(f), *args) if pass_.name == "fprop"]


HEADS = {
    "narrowing": (head, (6, 4)),
    "a window": (lambda x, w, v: conv(resize(x), w), (12, 8)),
    "a stride": (lambda x, w, v: conv(resize(x), w[:1, :1], strides=2), (12, 8)),
    "padding": (lambda x, w, v: conv(pad(resize(x)), w[:1, :1]), (12, 8)),
    "another use": (lambda x, w, v: conv(y := resize(x), w[:1, :1]) * y, (12, 8)),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_pointwise_convolution_runs_before_a_resize(name):
    f, size = HEADS[name]
    assert convolved_sizes(f, *ARGS) == [size]


def test_resizing_in_half_types():
    assert_as_accurate_fused(head, *in_half(ARGS))
    assert convolved_sizes(head, *(v.astype(np.float16) for v in ARGS)) == [(12, 8)]


@pytest.mark.parametrize("between", [aligning_corners, lambda x: pad(x, "wrap")])
def test_mixed_precision_resamples_in_the_half_type(between):
    def f(x, w):
        return conv(between(conv(x, w))[None][0], w)  # Equinox adds an axis for each layer.

    mixed = jcc.fuse(f, dtype=jnp.bfloat16)
    with jax.default_matmul_precision("default"):
        rows, got = jcc.explain(mixed, X, KERNEL).rows, jax.jit(mixed)(X, KERNEL)
    assert [row.shapes.split()[0] for row in rows if row.operation == "resample"] == ["bfloat16"]
    want = on_cpu(f, X, KERNEL)
    assert np.linalg.norm(got - want) < 2**-6 * np.linalg.norm(want)


def bordered(mode, **keywords):
    return lambda x, w, v: conv(pad(conv(x, w), mode, **keywords), w)


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge"])
def test_a_border_between_layers_is_one_pass(mode):
    assert_fuses(bordered(mode), *ARGS, expected=["padding"])


def with_its_rows(x, w, v):
    rows = pad(conv(x, w), "wrap", [(1, 1), (0, 0)])
    return conv(pad(rows, "wrap", [(0, 0), (1, 1)]), w), rows


NEARLY_BORDERS = {
    "odd reflection": bordered("reflect", reflect_type="odd"),
    "one axis": bordered("wrap", widths=[(1, 1), (0, 0)]),
    "after XLA's work": lambda x, w, v: conv(pad(jnp.sin(x), "reflect"), w),
    "a half-padded image has another use": with_its_rows,
}


@pytest.mark.parametrize("name", NEARLY_BORDERS)
def test_other_borders_stay(name):
    f = NEARLY_BORDERS[name]
    assert chains(jcc.fuse(f), *ARGS) == []
    assert_trees_close(jax.jit(jcc.fuse(f))(*ARGS), on_cpu(f, *ARGS))


def block(x, w, v):
    return head(conv(pad(resize(x), "wrap", [(2, 2), (1, 1)]), w), w, v)


@pytest.mark.parametrize("name", ["jvp", "second order", "ensemble"])
def test_transformations(name):
    around = AROUND[name]
    assert_trees_close(jax.jit(around(jcc.fuse(block)))(*ARGS), on_cpu(around(block), *ARGS))


def test_a_resize_inside_a_loop_and_a_checkpoint():
    def f(x):
        step = jax.checkpoint(lambda x: jnp.sin(resize(resize(x), (6, 4))))
        return lax.scan(lambda x, _: (step(x), None), x, length=2)[0]

    assert_fuses(f, X, expected=["resize", "resize"])


@pytest.mark.parametrize(("style", "spec"), [("auto", P(None, "data")), ("explicit", P("data"))])
def test_shards(style, spec):
    assert_fuses_on_shards(block, [random(4, 12, 4, 8), KERNEL, VECTOR], style, [spec, P(), P()])


def max_pool(x):
    return nn.max_pool(x, (4, 4), (2, 2))


def with_ties(x):
    return jnp.round(x) + (x - lax.stop_gradient(x))


def causal(x):
    return jnp.concatenate([jnp.zeros_like(x[:, :2]), x], 1)


FOLDED_PADDING = {
    "twice": lambda x, w, v: conv(pad(pad(x)), w),
    "concatenated zeros": lambda x, w, v: conv(causal(x), w),
    "of a single row": lambda x, w, v: conv(pad(x.reshape(3, 1, 24, 8)), w),
    "a sum pool": lambda x, w, v: nn.avg_pool(pad(x), (3, 3), (2, 2), "SAME"),
    "minus infinity": lambda x, w, v: max_pool(pad(with_ties(x), constant_values=-np.inf)),
    "after a rectifier": lambda x, w, v: max_pool(pad(relu(with_ties(x) - 1))),
}


@pytest.mark.parametrize("name", FOLDED_PADDING)
def test_padding_joins_the_layer_that_follows(name):
    assert_fuses(FOLDED_PADDING[name], *ARGS)
    assert primitives(jcc.fuse(FOLDED_PADDING[name]), *ARGS).isdisjoint({"pad", "concatenate"})


def test_a_padded_max_pool_joins_its_chain():
    def stem(x, w):
        return max_pool(pad(relu(standardise(conv(x, w)))))

    assert_fuses(stem, X, KERNEL, expected=["conv, batch norm, relu, max pool"])


KEPT_PADDING = {
    "zeros around any values": lambda x, w, v: max_pool(pad(x - 2)),
    "a slope at zero": lambda x, w, v: max_pool(pad(jnp.maximum(with_ties(x) - 1, 0))),
    "a window of zeros alone": lambda x, w, v: nn.max_pool(pad(relu(x)), (2, 2)),
    "concatenated ones": lambda x, w, v: conv(jnp.concatenate([jnp.ones_like(x[:, :2]), x], 1), w),
}


@pytest.mark.parametrize("name", KEPT_PADDING)
def test_other_padding_stays(name):
    assert_fuses(KEPT_PADDING[name], *ARGS)
    assert not primitives(jcc.fuse(KEPT_PADDING[name]), *ARGS).isdisjoint({"pad", "concatenate"})


def test_a_cast_does_not_part_padding_from_its_convolution():
    def f(x, w):
        return conv(pad(jnp.sin(x.astype("float32"))).astype(w.dtype), w)

    assert "pad" not in primitives(jcc.fuse(f), *in_half([X, KERNEL]))
    assert_same_widened(f, [X, KERNEL])


def test_casts_do_not_part_an_upsampling_from_its_convolution():
    def f(x, w):
        return conv(upsample(x.astype("float32")).astype(w.dtype), w)

    assert chains(jcc.fuse(f), *in_half([X, KERNEL])) == ["upsampling, conv"]
    assert_as_accurate_fused(f, *in_half([X, KERNEL]))


def test_gradients_that_the_model_sums_in_float32_do_not_overflow():
    def f(x):
        return upsample(x).astype("float16")

    (dx,) = jax.jit(lambda x: jax.vjp(jcc.fuse(f), x)[1](jnp.full_like(f(x), 2**15)))(X)
    np.testing.assert_array_equal(dx, 2**17)


@pytest.mark.parametrize("merges_first", [False, True])
def test_frames_that_become_a_batch_keep_their_layers(merges_first):
    def in_time(video, w):
        padded = jnp.pad(video, [(0, 0), (2, 0), (0, 0), (0, 0), (0, 0)])
        numbers = ("NDHWC", "DHWIO", "NDHWC")
        return lax.conv_general_dilated(padded, w[:, :1, None], (1, 1, 1), "VALID", None, None, numbers)

    def f(video, w, v):
        video = in_time(video, w) + v
        frames = video.reshape(-1, 6, 4, 8) if merges_first else video
        frames = frames.repeat(2, -2).repeat(2, -3).reshape(-1, 12, 8, 8)
        return in_time((conv(frames, w) + v).reshape(2, 3, 12, 8, 8), w)

    args = random(2, 3, 6, 4, 8), KERNEL, VECTOR
    assert_fuses(f, *args, expected=["conv, bias", "upsampling, conv, bias"])
    assert "pad" not in primitives(jcc.fuse(f), *args)
