"""The kernels' casts and the fixed norms of many layers, which a few launches prepare together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support.fusing import gradient
from support.meshes import gathered_bytes, make_mesh, place
from support.programs import assert_trees_close, call_names, cuda_text, random
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc
from jax_cudnn_conv._accelerate.matching import fixed_norms, kernel_casts
from jax_cudnn_conv._passes.parameters import CastKernels
from jax_cudnn_conv._primitive import parameters

PREPARING = {"cast_kernels", "split_vector"}
X = random(4, 5, 6, 8)
LAYERS = [
    (random(taps, taps, ins, outs, seed=i) / 4, random(outs, seed=i), 1 + random(outs, seed=i + 9) ** 2)
    for i, (taps, ins, outs) in enumerate([(1, 8, 8), (1, 8, 8), (3, 8, 16), (1, 16, 8), (1, 8, 8)])
]


def network(x, layers, gain=lambda var: lax.rsqrt(var + 1e-3)):
    x = x.astype(jnp.bfloat16)
    for w, mean, var in layers:
        x = jax.nn.relu(((conv(x, w.astype(x.dtype)) - mean) * gain(var) + var).astype(x.dtype))
    return x.astype(jnp.float32)


def preparing(f, *args):
    return sorted(set(call_names(cuda_text(f, *args))) & PREPARING)


@pytest.fixture
def apart(monkeypatch):
    """Runs the network without either step."""

    def run(around=lambda f: f):
        with monkeypatch.context() as patch:
            for module in (fixed_norms, kernel_casts):
                patch.setattr(module, "joins_launches", lambda options: False)
            return jax.jit(around(jcc.fuse(network)))(X, LAYERS)

    return run


@pytest.fixture
def together_on_twins(monkeypatch):
    """Any machine then runs what a GPU would, with the twins in place of the two kernels."""
    seen = []
    monkeypatch.setattr(parameters, "_is_for_one_gpu", lambda lowering: True)
    monkeypatch.setattr(parameters, "_run", lambda pass_, *arrays: seen.append(pass_) or pass_.twin(*arrays))
    return seen


def test_what_is_prepared_together(at_any_size):
    fused = jcc.fuse(network)
    assert preparing(fused, X, LAYERS) == ["cast_kernels", "split_vector"]
    assert preparing(gradient(jax.jit(fused)), X, LAYERS) == ["cast_kernels"]
    assert preparing(fused, X, LAYERS[:3]) == []
    assert preparing(jcc.fuse(lambda x: network(x, LAYERS)), X) == []
    across_channels = jcc.fuse(lambda *args: network(*args, gain=lambda var: var / var.sum()))
    assert preparing(across_channels, X, LAYERS) == ["cast_kernels"]


def test_the_results_stay_the_same(at_any_size, together_on_twins, apart, monkeypatch):
    layouts = iter(["as stored", "transposed", "transposed", None, "as stored"])
    monkeypatch.setattr(kernel_casts, "_rounds_its_kernel", lambda layer: False)
    monkeypatch.setattr(parameters.KernelUse, "layout", lambda use: next(layouts))
    with jcc.options(search="heuristic"):
        result = jax.jit(jcc.fuse(network))(X, LAYERS)
        assert {pass_.name for pass_ in together_on_twins} == PREPARING
        assert [sum(p.transposed) for p in together_on_twins if isinstance(p, CastKernels)] == [2]
        assert_trees_close(result, apart())


def with_one_layer_mapped(f):
    def run(x, layers):
        first, *others = layers
        stacked = jax.tree.map(lambda v: jnp.stack([v, v / 2]), first)
        return jax.vmap(lambda first: jax.jit(f)(x, [first, *others]))(stacked)

    return run


@pytest.mark.parametrize("around", [gradient, with_one_layer_mapped])
def test_transformations(around, at_any_size, apart):
    f = around(jcc.fuse(network))
    with jcc.options(search="heuristic"):
        assert "jcc_prepare" in str(jax.make_jaxpr(jcc.fuse(network))(X, LAYERS))
        assert_trees_close(jax.jit(f)(X, LAYERS), apart(around))


def test_a_widening_layer_can_be_differentiated_later(at_any_size):
    layers = [(random(1, 1, 8, 40), random(40), 1 + random(40) ** 2)]
    gradients = jax.eval_shape(gradient(jax.jit(jcc.fuse(network))), X, layers)
    assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, layers)


def test_sharded_parameters_are_not_gathered(at_any_size):
    def branches(x, layers):
        return [network(x, [layer]) for layer in layers]

    mesh = make_mesh("auto", data=4)
    with jax.default_device(mesh.devices.flat[0]), jax.set_mesh(mesh):
        specs = [P(None, None, None, "data"), P("data"), P("data")]
        layers = [place(mesh, [v + i for v in LAYERS[0]], specs) for i in range(4)]
        traced = jax.jit(jcc.fuse(branches)).trace(*place(mesh, [X], [P()]), layers)
        assert "jcc_prepare" in str(traced.jaxpr)
        assert gathered_bytes(traced.lower().compile()) == 0


@pytest.mark.gpu
def test_the_kernels_give_the_same_results(apart):
    with jcc.options(search="heuristic"):
        assert set(call_names(jax.jit(jcc.fuse(network)).lower(X, LAYERS).as_text())) >= PREPARING
        result = jax.jit(jcc.fuse(network))(X, LAYERS)
        expected = apart()
    np.testing.assert_allclose(result, expected, rtol=2**-7, atol=2**-7)
