"""A fixed norm after a convolution of a concatenation runs in the epilogues of the parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import relu
from support.forwards import assert_as_accurate_forwards
from support.fusing import AROUND, assert_fuses, assert_same_widened, chains, passes
from support.meshes import gathered_bytes, make_mesh, place
from support.programs import NHWC, assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv
from support.widening import in_half

import jax_cudnn_conv as jcc

ARGS = random(4, 4, 4, 64), random(3, 3, 128, 8) / 32, 1 + random(8) / 4


def joined(x):
    return jnp.concatenate([x, jnp.sin(x)], -1)


def fixed_norm(z, v):
    return (z - v) * lax.rsqrt(v * v) + v


def decoder(x, w, v):
    return relu(fixed_norm(conv(joined(x), w), v))


def with_three_parts(x, w, v):
    return fixed_norm(conv(jnp.concatenate([x, jnp.sin(x), -x], -1), jnp.tile(w, (2, 1))[:, :, :192]), v)


def with_a_learned_slope(x, w, v):
    y = fixed_norm(conv(joined(x), w), v)
    return jnp.where(y > 0, y, v / 8 * y)


NETWORKS = {
    "a decoder": (decoder, 2),
    "three parts": (with_three_parts, 3),
    "a residual": (lambda x, w, v: relu(fixed_norm(conv(joined(x), w), v) + x[..., :8]), 2),
    "a learned slope": (with_a_learned_slope, 2),
    "transposed": (
        lambda x, w, v: relu(fixed_norm(lax.conv_transpose(joined(x), w, (2, 2), "SAME", None, NHWC), v)),
        2,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_parts_are_the_only_passes(name):
    f, parts = NETWORKS[name]
    assert [pass_.epilogue.scale for pass_ in passes(jcc.fuse(f), *ARGS)] == [True] * parts
    assert_trees_close(jax.jit(jcc.fuse(f))(*ARGS), on_cpu(f, *ARGS))
    assert_fuses(f, *ARGS)
    assert_as_accurate_forwards(f, *in_half(ARGS))


@pytest.mark.parametrize("name", AROUND)
def test_transformations(name):
    assert_same_widened(decoder, ARGS, AROUND[name])


def test_an_ensemble_that_is_not_differentiated():
    def ensemble(f):
        return lambda x, w, v: jax.vmap(f, (None, 0, 0))(x, jnp.stack([w, -w]), jnp.stack([v, 2 * v]))

    assert_same_widened(decoder, ARGS, ensemble)


def test_a_large_scale_does_not_overflow_float16():
    def f(x, w, mean):
        z = conv(jnp.concatenate([x, 2 * x], -1), w).astype(np.float32)
        return relu((z - mean) * (mean * 4) + 1).astype(x.dtype)

    args = (
        np.ones((2, 4, 4, 64), np.float16),
        np.ones((1, 1, 128, 8), np.float16),
        np.full(8, 192, np.float32),
    )
    (links,) = chains(jcc.fuse(f), *args)
    assert links.startswith("concatenation, conv, ") and links.endswith("relu")
    np.testing.assert_array_equal(jax.jit(jcc.fuse(f))(*args), 1)


@pytest.mark.parametrize(
    ("style", "specs"),
    [
        ("auto", [P("data"), P(), P()]),
        ("auto", [P(None, "data"), P(), P()]),
        ("auto", [P(), P(None, None, None, "data"), P("data")]),
        ("explicit", [P("data"), P(), P()]),
    ],
)
def test_sharding(style, specs):
    mesh = make_mesh(style, data=4)
    with jax.default_device(mesh.devices.flat[0]), jax.set_mesh(mesh):
        placed = place(mesh, ARGS, specs)
        step = jax.jit(jcc.fuse(decoder)).lower(*placed).compile()
        result = step(*placed)
    assert specs[0] == P() or gathered_bytes(step) == 0
    assert_trees_close(result, on_cpu(decoder, *ARGS))
