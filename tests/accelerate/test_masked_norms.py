"""Norms whose statistics leave out masked pixels, by `where` or by a product."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, silu
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_as_accurate_fused,
    assert_fuses,
    assert_fuses_on_shards,
    max_pool,
)
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc

ARGS = X, KERNEL, VECTOR


def valid(x):
    return x[..., :1] > -0.5


def flax_norm(x, mask, layer=None):
    """With its running averages."""
    layer = layer or nn.BatchNorm(False)
    variables = layer.init(jax.random.key(0), x)
    return layer.apply(variables, x, mask=mask, mutable=["batch_stats"])


def weighted_norm(x, keep, of_variance=None):
    count = jnp.maximum((jnp.ones_like(x) * keep).sum((0, 1, 2)), 1)
    mean = (x * keep).sum((0, 1, 2)) / count
    var = ((x - mean) * (x - mean) * (keep if of_variance is None else of_variance)).sum((0, 1, 2)) / count
    return (x - mean) * lax.rsqrt(var + 1e-3)


def with_where(x, w, v):
    return relu(flax_norm(conv(x, w) + v, valid(x))[0])


def masked_again(x, w, v):
    keep = 1 - (~valid(x)).astype(x.dtype)
    return silu(weighted_norm(conv(x, w), keep) * v * keep)


def mask_from_the_mean(x, w, v):
    mask = valid(x)
    mean = x.mean((0, 1, 2), where=mask)
    return relu((x - mean) / x.std((0, 1, 2), where=x[..., :1] > mean[0]))


CASES = {
    "Flax's": (with_where, ["masked batch norm, relu"]),
    "with its averages": (lambda x, w, v: flax_norm(x, valid(x[:, :, :1])), ["masked batch norm"]),
    "whole samples": (
        lambda x, w, v: flax_norm(x, np.array([True, False, True])[:, None, None, None]),
        ["masked batch norm"],
    ),
    "for each sample": (
        lambda x, w, v: silu(
            (x - x.mean((1, 2), keepdims=True, where=(mask := valid(x))))
            / x.std((1, 2), keepdims=True, where=mask)
        ),
        ["masked instance norm, silu"],
    ),
    "a product": (
        lambda x, w, v: max_pool(relu(weighted_norm(x, valid(x).astype(x.dtype)))),
        ["masked batch norm, relu, max pool"],
    ),
    "masked again before the activation": (masked_again, ["moments of a masked batch norm"]),
    "after a concatenation": (
        lambda x, w, v: relu(flax_norm(jnp.concatenate([x, jnp.sin(x)], -1), valid(x))[0]),
        ["masked batch norm, relu"],
    ),
    "weights other than 0 and 1": (lambda x, w, v: relu(weighted_norm(x, valid(x) * x[..., 1:2] ** 2)), []),
    "two masks": (lambda x, w, v: relu(weighted_norm(x, valid(x), valid(-x))), []),
    "a mask for each channel": (lambda x, w, v: relu(flax_norm(x, x > -1)[0]), []),
    "a mask that needs the mean": (mask_from_the_mean, None),
}


@pytest.mark.parametrize("name", CASES)
def test_masked_norms_and_their_look_alikes(name):
    f, expected = CASES[name]
    assert_fuses(f, *ARGS, expected=expected)


def test_the_moments_are_taken_of_a_half_image_that_the_model_widens():
    def f(x):
        keep = valid(x).astype(np.float32)
        return silu((weighted_norm(x.astype(np.float32), keep) * keep).astype(x.dtype))

    explanation = jcc.explain(jcc.fuse(f), X.astype(jnp.bfloat16))
    assert [(row.operation, row.shapes.split()[0]) for row in explanation.rows] == [
        ("norm_statistics", "bfloat16")
    ]
    assert_as_accurate_fused(f, X.astype(jnp.bfloat16))


@pytest.mark.parametrize("hidden", [np.nan, np.inf])
@pytest.mark.parametrize(
    "norm", [weighted_norm, lambda x, mask: flax_norm(x, mask)[0]], ids=["product", "where"]
)
def test_only_a_product_lets_a_masked_value_spoil_its_channel(norm, hidden):
    def f(x, mask):
        return relu(norm(x, mask.astype(x.dtype) if norm is weighted_norm else mask))

    x, mask = np.array(X), np.array(valid(X))
    x[1, 2, 3, 4], mask[1, 2, 3] = hidden, False
    np.testing.assert_allclose(jax.jit(jcc.fuse(f))(x, mask), on_cpu(f, x, mask), atol=1e-5)


@pytest.mark.parametrize(("f", "name"), [(with_where, "batches"), (masked_again, "jvp")])
def test_transformations(f, name):
    assert_trees_close(jax.jit(AROUND[name](jcc.fuse(f)))(*ARGS), on_cpu(AROUND[name](f), *ARGS))


@pytest.mark.parametrize(
    ("f", "style", "spec"),
    [(with_where, "explicit", jax.P("data")), (masked_again, "auto", jax.P(None, "data"))],
)
def test_on_shards(f, style, spec):
    assert_fuses_on_shards(f, (random(4, 8, 4, 8), KERNEL, VECTOR), style, (spec, jax.P(), jax.P()))
