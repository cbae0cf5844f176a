"""Norms over each pixel's channels, however they are spelled, and what only looks like one."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import relu, silu
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_as_accurate_fused,
    assert_fuses,
    assert_fuses_on_shards,
    chains,
    max_pool,
    passes,
    standardise,
)
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv
from support.widening import in_half

import jax_cudnn_conv as jcc

ARGS = X, KERNEL, VECTOR


def flax_norm(x, v, **settings):
    return nn.LayerNorm(**settings).apply({"params": {"scale": v, "bias": v / 2}}, x)


def equinox_norm(x, v):
    layer = eqx.tree_at(lambda layer: layer.weight, eqx.nn.LayerNorm(8), v)
    return jax.vmap(jax.vmap(jax.vmap(layer)))(x)


def haiku_norm(x, v):
    layer = hk.transform(lambda x: hk.LayerNorm(-1, True, False)(x))
    return layer.apply({"layer_norm": {"scale": v}}, None, x)


def rms(x, axis=-1):
    return x * lax.rsqrt(jnp.square(x).mean(axis, keepdims=True) + 1e-4)


def length_norm(x):
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 2.5)  # The floor often applies.


def channels_first(x, w, v):
    x = silu(standardise(x.transpose(0, 3, 1, 2), 1) * v[:, None, None])
    return lax.conv(x, w.transpose(3, 2, 0, 1), (1, 1), "SAME")


def frames_then_video(x, w, v):
    video = conv(x, w).reshape(1, *x.shape)
    y = silu(flax_norm(video, v))
    return lax.conv_general_dilated(y, w[None], (1, 1, 1), "SAME", None, None, ("NDHWC", "DHWIO", "NDHWC"))


def with_stopped_statistic(x):
    return x / lax.stop_gradient(jnp.sqrt((x**2).sum(-1, keepdims=True)))


SPELLINGS = {
    "flax": (lambda x, w, v: relu(flax_norm(conv(x, w) + v, v)), "bias, layer norm, relu"),
    "equinox": (lambda x, w, v: equinox_norm(x, v), "layer norm"),
    "haiku": (lambda x, w, v: jax.nn.gelu(haiku_norm(x, v)), "layer norm, gelu"),
    "epsilon outside the root": (
        lambda x, w, v: (x - x.mean(-1)[..., None]) / (x.std(-1, ddof=1)[..., None] + 0.1),
        "layer norm",
    ),
    "length with a floor": (lambda x, w, v: silu(length_norm(x) * 3 * v), "RMS norm, silu"),
    "an own activation": (lambda x, w, v: jax.nn.mish(rms(x) * (1 + v)), "RMS norm"),
    "a stopped statistic": (lambda x, w, v: with_stopped_statistic(x), "RMS norm"),
    "channels first": (channels_first, "layer norm, silu"),
    "frames, then a video": (frames_then_video, "layer norm, silu"),
    "runs of channels": (lambda x, w, v: rms(x.reshape(3, 6, 4, 2, 4)).reshape(x.shape) * v, "RMS norm"),
    "a skip connection": (lambda x, w, v: jnp.sin(rms(x) @ w[0, 0]) * x, "RMS norm"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    f, links = SPELLINGS[name]
    assert_fuses(f, *ARGS, expected=[links])


def test_a_bias_moves_past_a_max_pool():
    def f(x, w, v):
        return rms(max_pool(conv(x, w) + v))

    assert_fuses(f, *ARGS, expected=["conv, max pool", "bias, RMS norm"])


def test_the_backward_pass_adds_a_skip_connections_gradient():
    gradient = jax.grad(jcc.fuse(lambda x: (conv(rms(x), KERNEL) + x).sum()))
    assert [p.adds_skip for p in passes(gradient, X) if p.name == "channel_norm_backward"] == [True]


def with_its_statistic(x, w, v):
    factor = lax.rsqrt(jnp.square(x).mean(-1, keepdims=True))
    return x * factor, factor


def anothers_statistic(x, w, v):
    x = x[:, :4]
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)).swapaxes(1, 2)


def along_the_wrong_axis(x, w, v):
    x = jnp.concatenate([x, -x], 2)[0, :1]
    return x * lax.rsqrt(jnp.square(x).mean(-1))


NEAR_MISSES = {
    "a statistic with another use": (with_its_statistic, "another use"),
    "another pixel's statistic": (anothers_statistic, "more than one pixel's channels"),
    "a statistic along the wrong axis": (along_the_wrong_axis, "more than one pixel's channels"),
    "another image's statistic": (
        lambda x, w, v: jnp.sin(x @ w[0, 0]) * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True)),
        "more than one pixel's channels",
    ),
    "over the width too": (lambda x, w, v: rms(x, (2, 3)), "over neither"),
    "every other channel": (lambda x, w, v: rms(x.reshape(3, 6, 4, 4, 2), 3), "over neither"),
    "odd channels": (lambda x, w, v: rms(x[..., :7]), "multiple of 16 bytes"),
    "very many channels": (lambda x, w, v: rms(jnp.tile(x[:1], 129)), "over 4096 bytes"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_with_their_reason(name):
    f, reason = NEAR_MISSES[name]
    assert_fuses(f, *ARGS, expected=[])
    left = jcc.explain(jcc.fuse(f), *ARGS).left
    assert [reason in found for what, found in left if what == "norm"] == [True]


@pytest.mark.parametrize(
    "f", [jax.nn.softmax, lambda x: x - x.mean(-1, keepdims=True)], ids=["softmax", "linear"]
)
def test_a_sum_of_no_squares_is_no_norm(f):
    assert chains(jcc.fuse(f), X) == []


def test_a_frozen_norm_has_no_backward_pass():
    gradient = jax.grad(jcc.fuse(lambda x: (lax.stop_gradient(rms(x)) * x[:, ::-1]).sum()))
    assert [p.name for p in passes(gradient, X)] == ["channel_norm"]


def test_a_norm_that_the_loss_ignores_spoils_no_gradient():
    with_features = jcc.fuse(lambda x: (x, x / jnp.linalg.norm(x, axis=-1, keepdims=True)))
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: with_features(x)[0].sum()))(0 * X), 1)


def test_values_that_are_not_finite_stay_in_their_pixel():
    x = X.copy()
    x[0, 0, 0, 0], x[1, 1, 1, 1], x[2, 2, 2] = np.inf, np.nan, 0

    def value_and_gradient(f):
        return jax.jit(lambda x: (f(x), jax.vjp(f, x)[1](X)[0]))(x)

    for got, want in zip(value_and_gradient(jcc.fuse(length_norm)), value_and_gradient(length_norm)):
        np.testing.assert_allclose(got, want, atol=1e-5)


def block(x, w, v):
    return conv(silu(flax_norm(x, v)), w) + x


@pytest.mark.parametrize("name", AROUND)
def test_transformations(name):
    assert_trees_close(jax.jit(AROUND[name](jcc.fuse(block)))(*ARGS), on_cpu(AROUND[name](block), *ARGS))


@pytest.mark.parametrize("inside_jit", [False, True])
def test_each_member_of_an_ensemble_keeps_its_statistics(inside_jit):
    def member(x, w, v):
        return relu(flax_norm(conv(x, w) + v, v))

    def ensemble(f):
        return jax.grad(lambda w, v: jnp.sin(jax.vmap(f, (None, 0, 0))(X, w, v)).sum(), (0, 1))

    ours = ensemble(jax.jit(jcc.fuse(member)) if inside_jit else jcc.fuse(member))
    members = np.stack([KERNEL, -KERNEL]), np.stack([VECTOR, 2 - VECTOR])
    assert [p.groups for p in passes(ours, *members) if p.name.startswith("channel_norm")] == [2, 2]
    assert_trees_close(jax.jit(ours)(*members), on_cpu(ensemble(member), *members))


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_sharding(style):
    assert_fuses_on_shards(block, (random(4, 6, 4, 8), KERNEL, VECTOR), style, [P("data"), P(), P()])


def test_a_half_type_loses_no_accuracy():
    assert_as_accurate_fused(lambda x, v: silu(flax_norm(x, v)), *in_half([X + 3, VECTOR]))
