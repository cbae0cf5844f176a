"""A skip connection around a norm, whose gradient the norm's last pass adds."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.nn import silu
from support.fusing import (
    AROUND,
    KERNEL,
    VECTOR,
    X,
    assert_fuses,
    gradient,
    in_groups,
    max_pool,
    results_and_gradients,
    standardise,
)
from support.meshes import gathered_bytes, make_mesh, place
from support.programs import assert_trees_close, no_tf32, on_cpu, random  # noqa: F401
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc

ARGS = X, KERNEL, VECTOR


def block(x, w, v):
    return x + conv(silu(in_groups(x) * v), w)


def with_a_shortcut_before(x, w, v):
    shortcut = conv(x, w[:1, :1])
    return shortcut * silu(in_groups(x) * v)


NETWORKS = {
    "a block": (block, 1),
    "two blocks": (lambda x, w, v: block(block(x, w, v), w, v), 2),
    "a shortcut": (lambda x, w, v: conv(silu(in_groups(x) * v), w) * conv(x, w[:1, :1]), 1),
    "two norms": (lambda x, w, v: conv(silu(in_groups(x) * v) * silu(standardise(x)), w), 1),
    "a pool": (lambda x, w, v: max_pool(silu(standardise(x) * v)) * conv(x, w, strides=2), 1),
    "a shortcut before": (with_a_shortcut_before, 0),
    "XLA's own skip": (lambda x, w, v: jnp.sin(x) * conv(silu(in_groups(x) * v), w), 0),
    "the norm's own residual": (lambda x, w, v: conv(silu(in_groups(x) * v + x), w), 0),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_gradients(name):
    f, count = NETWORKS[name]
    assert str(jax.make_jaxpr(gradient(jcc.fuse(f), 0))(*ARGS)).count("adds_skip=True") == count
    assert_fuses(f, *ARGS)


@pytest.mark.parametrize("name", AROUND)
def test_transformations(name):
    def network(x, w, v):
        return block(conv(x, w * v), w, v)

    assert_trees_close(jax.jit(AROUND[name](jcc.fuse(network)))(*ARGS), on_cpu(AROUND[name](network), *ARGS))


@pytest.mark.parametrize(
    ("style", "spec"), [("auto", P("data")), ("auto", P(None, "data")), ("explicit", P("data"))]
)
def test_sharding(style, spec):
    args, mesh = (random(4, 8, 4, 8), KERNEL, VECTOR), make_mesh(style, data=4)
    with jax.default_device(mesh.devices.flat[0]), jax.set_mesh(mesh):
        placed = place(mesh, args, [spec, P(), P()])
        step = jax.jit(results_and_gradients(jcc.fuse(block))).lower(*placed).compile()
        results = step(*placed)
    assert gathered_bytes(step) == 0
    assert_trees_close(results, on_cpu(results_and_gradients(block), *args))
