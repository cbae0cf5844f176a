"""`dtype=` narrows what lies between products, and nothing else."""

import functools
import pickle
from operator import itemgetter

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support.changed_blocks import in_windows
from support.frameworks import FRAMEWORKS, KERNEL_SHAPE
from support.fusing import AROUND, KERNEL, VECTOR, X, chains, max_pool, standardise, upsample
from support.meshes import make_mesh, place
from support.programs import NHWC, on_cpu, random
from support.programs import lax_conv as conv

import jax_cudnn_conv as jcc
from jax_cudnn_conv._base.jax_internals import all_equations

mixed = functools.partial(jcc.fuse, dtype=jnp.bfloat16)


def error(got, want):
    got, want = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (got, want))
    assert got.dtype == want.dtype
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def product_types(f, *args):
    return {dtype for _, dtype in jcc.explain(f, *args).types}


class Network(nn.Module):
    dtype: object = None
    block: type = None

    @nn.compact
    def __call__(self, x):
        layer = functools.partial(nn.Conv, 8, (3, 3), dtype=self.dtype)
        skip = x = nn.relu(nn.BatchNorm(False, dtype=self.dtype)(layer(use_bias=False)(x)))
        x = nn.avg_pool(x, (2, 2), (2, 2))
        for _ in range(2):
            x = (self.block or Block)(self.dtype)(x)
        x = nn.gelu(nn.RMSNorm(dtype=self.dtype)(x))
        x = jnp.concatenate([nn.leaky_relu(layer()(upsample(x))), skip], -1)
        return nn.Dense(4, dtype=self.dtype)(max_pool(nn.relu(layer()(x))).mean((1, 2)))


class Block(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x):
        y = nn.silu(nn.GroupNorm(2, dtype=self.dtype)(nn.Conv(8, (3, 3), dtype=self.dtype)(x)))
        y *= nn.sigmoid(nn.Dense(8, dtype=self.dtype)(y.mean((1, 2), keepdims=True)))
        return nn.relu(x + nn.Conv(8, (1, 1), dtype=self.dtype)(y))


@pytest.mark.parametrize("block", [Block, nn.remat(Block)], ids=["plain", "checkpoint"])
def test_a_model_runs_as_if_converted_by_hand(block):
    variables = jax.jit(Network(block=block).init)(jax.random.key(0), X)

    def step(model):
        return jax.grad(lambda v, x: jnp.sin(model.apply(v, x, mutable=True)[0].astype("float32")).sum())

    ours = step(jcc.accelerate(Network(block=block), dtype="bfloat16"))
    by_hand = step(jcc.accelerate(Network(jnp.bfloat16, block)))
    assert chains(ours, variables, X) == chains(by_hand, variables, X)
    assert product_types(ours, variables, X) == {"bfloat16"}
    # A ReLU or a pool that tips the other way can double the error of one draw.
    draws = [random(*X.shape, seed=seed) for seed in range(15)]
    exact = on_cpu(jax.vmap(step(Network(block=block)), (None, 0)), variables, np.stack(draws))
    our_error, hand_error = (
        np.median([error(run(variables, x), jax.tree.map(itemgetter(i), exact)) for i, x in enumerate(draws)])
        for run in map(jax.jit, (ours, by_hand))
    )
    assert our_error < 1.5 * hand_error


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework(framework, dtype):
    x, kernel = random(2, 6, 6, 4), random(*KERNEL_SHAPE)

    def model(wrap):
        call = FRAMEWORKS[framework](wrap, lambda layer, self, x: layer(x))
        return lambda kernel: call(kernel, x)[:2]

    ours, plain = model(functools.partial(jcc.accelerate, dtype=dtype)), model(lambda model: model)
    assert product_types(ours, kernel) == {dtype}
    for run in (jax.jit(ours), ours):
        assert 0 < error(run(kernel), on_cpu(plain, kernel)) < 2 * jnp.finfo(dtype).eps


def block(x, w, v):
    x = jax.nn.silu(standardise(conv(x, w)) * v)
    return conv(x + jax.nn.silu(conv(x, w / 8) + v), w / 8)


IN_CONTROL_FLOW = {
    "scan": lambda f: lambda x, w, v: lax.scan(lambda x, _: (f(x, w, v), None), x, length=2)[0],
    "cond": lambda f: lambda x, w, v: lax.cond(v[0] < 9, f, lambda x, *_: x, x, w, v),
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
}


@pytest.mark.parametrize("name", IN_CONTROL_FLOW)
def test_inside_control_flow_and_eagerly(name):
    f, args = IN_CONTROL_FLOW[name](block), (X, KERNEL, VECTOR)
    assert product_types(mixed(f), *args) == {"bfloat16"}
    assert product_types(jcc.fuse(f), *args) == {"float32"}
    for run in (jax.jit(mixed(f)), mixed(f)):
        assert 1e-4 < error(run(*args), on_cpu(f, *args)) < 0.02


@pytest.mark.parametrize("name", AROUND)
def test_transformations(name):
    def f(x, w, v):
        return block(x, w, v) / 8

    around, args = AROUND[name], (X, KERNEL, VECTOR)
    assert 1e-4 < error(jax.jit(around(mixed(f)))(*args), on_cpu(around(f), *args)) < 0.05


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_sharding(style):
    mesh, args = make_mesh(style, data=4), (random(4, 8, 4, 8), KERNEL, VECTOR)
    with jax.default_device(mesh.devices.flat[0]), jax.set_mesh(mesh):
        got = jax.jit(jax.grad(lambda *v: mixed(block)(*v).sum(), 1))(
            *place(mesh, args, [P("data"), P(), P()])
        )
    assert error(got, on_cpu(jax.grad(lambda *v: block(*v).sum(), 1), *args)) < 0.05


@jax.custom_vjp
def with_own_rule(x, w):
    return conv(x, w)


with_own_rule.defvjp(lambda x, w: jax.vjp(conv, x, w), lambda pullback, dy: pullback(dy))

AS_IT_WAS = {
    "precision": lambda x, w: lax.conv_general_dilated(
        x, w, (1, 1), "SAME", None, None, NHWC, precision="high"
    ),
    "custom_vjp": with_own_rule,
    "angles": lambda x, w: jnp.sin(1000 * x[..., :1] @ w[0, 0, :1]),
    "a dense layer's precision": lambda x, w: jnp.matmul(x, w[0, 0], precision="highest"),
    "integers": lambda x, w: ((99 * x).astype(int) @ (99 * w[0, 0]).astype(int)).astype(x.dtype),
    "another half type": lambda x, w: conv(x.astype("float16"), w.astype("float16")).astype(x.dtype),
}


@pytest.mark.parametrize("name", AS_IT_WAS)
def test_what_stays_as_it_was(name):
    def run(wrap):
        return jax.jit(jax.value_and_grad(lambda w: jnp.sin(wrap(AS_IT_WAS[name])(X, w)).sum()))(KERNEL)

    assert error(run(mixed), run(jcc.fuse)) < 1e-5


def test_float64_stays(x64):
    assert product_types(mixed(conv), np.float64(X), np.float64(KERNEL)) == {"float64"}


# Each takes an exact product of 12, and is far off if anything after that is rounded.
AFTER_A_PRODUCT = {
    "a cross-entropy": lambda z, x, again: jnp.log1p(-jax.nn.sigmoid(z)),
    "probabilities that also feed a layer": lambda z, x, again: (lambda p: jnp.log1p(-p) + again(p))(
        jax.nn.sigmoid(z)
    ),
    "a softmax": lambda z, x, again: jnp.log1p(-jax.nn.softmax(z * (jnp.arange(8) == 0))[..., 0]),
    "a small step from the input": lambda z, x, again: (lambda y: y - x + again(y))(x + 1e-3 * z),
    "a sum of losses": lambda z, x, again: z * 1.001 + (again(x) - 12),
    "a long sum": lambda z, x, again: (z / 7).sum() - z.size * 1.714,
}


@pytest.mark.parametrize("name", AFTER_A_PRODUCT)
def test_what_is_sensitive_is_not_rounded(name):
    def f(x, w):
        return AFTER_A_PRODUCT[name](x @ w, x, lambda y: y @ (0 * w))

    args = np.ones((2, 4, 4, 8), np.float32), np.full((8, 8), 1.5, np.float32)
    assert error(jax.jit(mixed(f))(*args), on_cpu(f, *args)) < 0.01


BETWEEN_LAYERS = {
    "layer norm": (lambda z, v: standardise(z, -1) * v, "channel_norm"),
    "max pool by reshape": (lambda z, v: in_windows(z).max((2, 4)) * v, "shared_max_pool"),
    "mean pool by reshape": (lambda z, v: in_windows(z).mean((2, 4)) * v, "sum_pool"),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_a_pass_between_layers_reads_and_writes_the_half_type(name):
    between, kernel = BETWEEN_LAYERS[name]
    traced = jax.make_jaxpr(mixed(lambda x, w, v: conv(between(conv(x, w) + v, v), w)))(X, KERNEL, VECTOR)
    (eqn,) = (e for e in all_equations(traced.jaxpr) if getattr(e.params.get("pass_"), "name", "") == kernel)
    assert eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype == jnp.bfloat16


def test_bilinear_resizing_between_layers_is_in_the_half_type():
    def f(x, w):
        return conv(jax.image.resize(conv(x, w), (2, 12, 12, 8), "bilinear"), w)

    assert product_types(mixed(f), X, KERNEL) == {"bfloat16"}
    assert error(jax.jit(mixed(f))(X, KERNEL), on_cpu(f, X, KERNEL)) < 0.01


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_wrapping_again_replaces_the_type(framework):
    def types_after(*dtypes):
        def wrap(model):
            return functools.reduce(lambda m, dtype: jcc.accelerate(m, dtype=dtype), dtypes, model)

        call = FRAMEWORKS[framework](wrap, lambda layer, self, x: layer(x))
        return product_types(lambda kernel: call(kernel, X[..., :4])[0], random(*KERNEL_SHAPE))

    assert types_after("float16", " BFloat16") == {"bfloat16"}
    assert types_after("float16", None) == {"float16"}


def test_a_pickle_keeps_the_type_and_trees_pass_both_ways():
    plain = eqx.nn.Linear(8, 8, key=jax.random.key(0))
    model = pickle.loads(pickle.dumps(jcc.accelerate(plain, dtype=jnp.float16)))
    assert product_types(lambda x: jax.vmap(model)(x), X[0, 0]) == {"float16"}
    assert not any(map(np.any, jax.tree.leaves(jax.tree.map(jnp.subtract, model, plain))))


@pytest.mark.parametrize("dtype", [jnp.float32, "half precision", int, 16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("wrap", [jcc.fuse, jcc.accelerate])
def test_any_other_type_is_refused(wrap, dtype):
    with pytest.raises(ValueError, match="bfloat16, float16 or None"):
        wrap(conv, dtype=dtype)


def test_explain_names_the_argument_for_a_float32_model():
    assert "dtype=jnp.bfloat16" in str(jcc.explain(jcc.fuse(block), X, KERNEL, VECTOR))
    printed = str(jcc.explain(mixed(block), X, KERNEL, VECTOR))
    assert "dtype=" not in printed
    assert "3 x  convolution  bfloat16" in printed
