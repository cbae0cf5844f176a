"""accelerate: every convolution is rerouted, and nothing else about the function changes."""

import gc
import weakref
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from support.programs import (
    assert_rerouted,
    assert_trees_close,
    call_names,
    call_problems,
    cuda_text,
    lax_conv,
    no_tf32,  # noqa: F401
    on_cpu,
    random,
    with_gradients,
)

import jax_cudnn_conv as jcc

X, W = random(2, 5, 4, 8), random(3, 3, 8, 8) / 8


@jax.custom_jvp
def with_jvp_rule(x, w):
    return lax_conv(x, w)


# The rules are wrong on purpose, to show that it is they that run.
with_jvp_rule.defjvps(lambda dx, _, x, w: 2 * lax_conv(dx, w), lambda dw, _, x, w: 3 * lax_conv(x, dw))


@jax.custom_vjp
def with_vjp_rule(x, w):
    return lax_conv(x, w)


with_vjp_rule.defvjp(
    lambda x, w: (2 * lax_conv(x, w), (x, w)), lambda saved, dy: jax.vjp(lax_conv, *saved)[1](3 * dy)
)


def solve(x, w):
    def operator(v):
        return v + lax_conv(v, w) / 8

    def iterate(operator, b):
        return 2 * b - operator(b)

    return lax.custom_linear_solve(operator, x, iterate, iterate)


NESTED = {
    "jit": jax.jit(jax.jit(lax_conv)),
    "scan": lambda x, w: lax.scan(lambda x, w: (lax_conv(x, w), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, lambda: lax_conv(x, w), lambda: lax_conv(x, -w)),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.tanh(lax_conv(x, w))),
    "custom_jvp": with_jvp_rule,
    "custom_vjp": with_vjp_rule,
    "rules in jit": jax.jit(lambda x, w: with_vjp_rule(jax.nn.relu(with_jvp_rule(x, w)), w)),
    "linear_solve": solve,
    "vmap": lambda x, w: jax.vmap(lax_conv, (None, 0))(x, jnp.stack([w, -w])),
    "constant": jax.jit(lambda x, w: lax_conv(lax_conv(x, W), w)),
    "accelerate": jax.jit(jcc.accelerate(lax_conv)),
}


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.slow
def test_nested_convolutions_in_either_order(name):
    f = NESTED[name]
    expected = on_cpu(with_gradients(f), X, W)

    def both_orders(x, w):
        return jcc.accelerate(with_gradients(f))(x, w), with_gradients(jcc.accelerate(f))(x, w)

    assert_rerouted(both_orders, X, W)
    assert_trees_close(jax.jit(both_orders)(X, W), (expected, expected))


def test_while_loop_and_forward_mode():
    def f(x, w):
        def body(state):
            return state[0] + 1, with_jvp_rule(state[1], w)

        return lax.while_loop(lambda state: state[0] + 0 * lax_conv(x, w).sum() < 2, body, (0, x))[1]

    def tangent(f, x, w):
        return jax.jvp(f, (x, w), (x, w))

    assert_rerouted(partial(tangent, jcc.accelerate(f)), X, W)
    expected = on_cpu(partial(tangent, f), X, W)
    assert_trees_close(jax.jit(partial(tangent, jcc.accelerate(f)))(X, W), expected)


def test_per_sample_gradients_run_the_same_passes_in_either_order():
    def per_sample(f):
        return jax.vmap(lambda x, w: with_gradients(f)(x[None], w)[1][1], (0, None))

    inside, outside = per_sample(jcc.accelerate(lax_conv)), jcc.accelerate(per_sample(lax_conv))
    inner, outer = ([(r.operation, r.shapes) for r in jcc.explain(f, X, W).rows] for f in (inside, outside))
    assert [operation for operation, _ in outer] == ["fprop", "wgrad"]
    assert outer == inner
    assert_trees_close(jax.jit(outside)(X, W), on_cpu(per_sample(lax_conv), X, W))


def test_arguments_and_results_of_any_kind():
    token, seen = object(), []

    def f(batch, layers, *, mode, post, token):
        y = batch["image"]
        for _ in range(layers):
            y = lax_conv(y, batch["kernels"][0])
        seen.append(y)
        if mode == "train" and float(y.std()) > 0:  # Needs a value, as only an eager call has.
            y = post(y)
        return {"y": y, "mode": mode, "layers": layers, "token": token, "mean": np.asarray(y).mean()}

    out = jcc.accelerate(f)({"image": X, "kernels": [W]}, 2, mode="train", post=jnp.abs, token=token)
    assert (out["mode"], out["layers"], out["token"]) == ("train", 2, token)
    assert type(out["layers"]) is int
    assert_trees_close(seen[0], on_cpu(lambda x, w: lax_conv(lax_conv(x, w), w), X, W))
    np.testing.assert_array_equal(out["y"], np.abs(seen[0]))


def test_keeps_the_name_and_signature_for_jit():
    def scaled(x, w, *, twice):
        """Scales."""
        return lax_conv(x, w) * (2 if twice else 1)

    fast = jcc.accelerate(scaled)
    assert (fast.__name__, fast.__doc__) == ("scaled", "Scales.")
    assert_rerouted(partial(jax.jit(fast, static_argnames="twice"), twice=True), X, W)


def test_keys_refs_and_callbacks_in_a_nested_jit():
    seen = []

    @jax.jit
    def f(key, total):
        y = lax_conv(jax.random.normal(key, X.shape), W)
        total[...] += y
        jax.debug.callback(seen.append, y, ordered=True)

    total = jax.new_ref(jnp.ones(X.shape))
    jcc.accelerate(f)(jax.random.key(0), total)
    jax.effects_barrier()
    expected = on_cpu(lambda: lax_conv(jax.random.normal(jax.random.key(0), X.shape), W))
    assert_trees_close((total[...] - 1, *seen), (expected, expected))


def test_float64_block_inside_a_float32_program():
    @jax.jit
    def f(x, w):
        with jax.enable_x64():
            y, (dx, _) = with_gradients(lax_conv)(x.astype(np.float64), w.astype(np.float64))
            return y.astype(np.float32), dx.astype(np.float32)

    assert_trees_close(jcc.accelerate(f)(X, W), on_cpu(f, X, W))


def test_default_precision_that_names_a_dot_algorithm_is_ignored_as_lax_ignores_it():
    def problems(precision):
        with jax.default_matmul_precision(precision):
            return call_problems(cuda_text(jcc.accelerate(lax_conv), X, W, implementation="cudnn"))

    assert problems("BF16_BF16_F32") == problems("default") != problems("highest")


def test_errors_pass_through_and_leave_lax_as_it_was():
    with pytest.raises(ValueError, match="feature dimension"):
        jcc.accelerate(lax_conv)(X[..., :3], W)
    with pytest.raises(TypeError, match="needs a function"):
        jcc.accelerate(X)
    assert call_names(cuda_text(lax_conv, X, W)) == []


def test_eager_call_does_not_reuse_laxs_executable_or_other_options():
    f = jax.jit(lambda x, w: lax_conv(x, w))
    for _ in range(2):
        f(X, W), jcc.accelerate(f)(X, W)
    # This project's kernels have no dense convolution, so the error shows that the call was rerouted.
    with jcc.options(implementation="cuda"):
        f(X, W), f(X, W)
        with pytest.raises(jcc.UnsupportedError):
            jcc.accelerate(f)(X, W)


def test_options_at_the_call_bind_a_rule_that_runs_later():
    def f(x, w):
        with jcc.options(implementation="xla"):
            return jcc.accelerate(with_vjp_rule)(x, w)

    assert call_names(cuda_text(with_gradients(f), X, W, implementation="cudnn")) == []


@pytest.mark.parametrize(
    "f", [lax_conv, jax.jit(with_gradients(NESTED["rules in jit"]))], ids=["bare", "jit"]
)
def test_second_eager_call_compiles_nothing(f, caplog):
    x, w = jnp.asarray(random(1, 3, 7, 8)), jnp.asarray(W)
    with jax.log_compiles():
        jcc.accelerate(f)(x, w)
        assert "Compiling" in caplog.text
        caplog.clear()
        jcc.accelerate(f)(x, w)
    assert "Compiling" not in caplog.text


def test_does_not_keep_a_dropped_function_alive():
    f = jax.jit(lambda x, w: jax.nn.relu(lax_conv(x, w)))
    jaxpr = weakref.ref(jax.make_jaxpr(jcc.accelerate(f))(X, W).eqns[0].params["jaxpr"])
    assert jaxpr() is not None
    del f
    jax.clear_caches()
    gc.collect()
    assert jaxpr() is None


def test_donation_by_a_jitted_function_inside():
    x = jnp.array(X)
    y = jcc.accelerate(jax.jit(lambda x, w: x + lax_conv(x, w), donate_argnums=0))(x, W)
    assert x.is_deleted()
    assert_trees_close(y, X + on_cpu(lax_conv, X, W))


def test_symbolic_shapes_are_left_to_lax():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 4, 8"), np.float32)
    exported = jax.export.export(jax.jit(jcc.accelerate(lax_conv)))(x, W)
    assert_trees_close(exported.call(X, W), on_cpu(lax_conv, X, W))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(16, (3, 3), 2, use_bias=False)(x)
        x = linen.relu(linen.BatchNorm(use_running_average=False)(x))
        x = linen.remat(linen.Conv)(16, (3, 3), feature_group_count=2, padding="CIRCULAR")(x)
        x = linen.ConvTranspose(8, (4, 4), (2, 2))(x)
        return linen.ConvTranspose(8, (2, 2), (2, 2), transpose_kernel=True)(x)


def filled(shapes):
    """Random weights, without compiling an initialiser."""
    return jax.tree.map(lambda leaf: random(*leaf.shape) / 8, shapes)


def assert_same_step_in_either_order(make_step, *args):
    """`make_step` takes what to wrap the model in."""
    stock = make_step(lambda model: model)
    inside, outside = make_step(jcc.accelerate), jcc.accelerate(jax.jit(stock))
    inner, outer = (cuda_text(step, *args, implementation="cudnn") for step in (inside, outside))
    assert "stablehlo.convolution" not in inner + outer
    assert call_problems(inner) == call_problems(outer)
    assert_trees_close(outside(*args), on_cpu(stock, *args))


def test_stock_linen_training_step():
    model, optimiser, x = LinenNet(), optax.sgd(0.1), random(2, 8, 6, 8)
    variables = filled(jax.eval_shape(model.init, jax.random.key(0), x))

    def make_step(wrap):
        def loss(params, x):
            y, state = wrap(model.apply)(variables | {"params": params}, x, mutable=["batch_stats"])
            return jnp.mean(y**2), state

        def step(params, x):
            gradients, state = jax.grad(loss, has_aux=True)(params, x)
            return optimiser.update(gradients, optimiser.init(params))[0], state

        return step

    assert_same_step_in_either_order(make_step, variables["params"], x)


def test_stock_equinox_training_step():
    def build():
        key = jax.random.key(0)
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(8, 16, 3, stride=2, padding=1, key=key),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.ConvTranspose2d(16, 16, 3, stride=2, padding=1, output_padding=1, groups=2, key=key),
            ]
        )

    static = eqx.filter(eqx.filter_eval_shape(build), callable, is_leaf=lambda x: x is jax.nn.relu)
    params = filled(jax.eval_shape(lambda: eqx.filter(build(), eqx.is_array)))

    def make_step(wrap):
        loss = eqx.filter_value_and_grad(lambda model, x: jnp.mean(jax.vmap(wrap(model.__call__))(x) ** 2))
        return lambda params, x: loss(eqx.combine(params, static), x)

    assert_same_step_in_either_order(make_step, params, random(3, 8, 6, 6))


@pytest.mark.parametrize("order", ["eager", "jit inside", "jit outside"])
def test_stock_nnx_model_is_updated_in_place(order):
    def build():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(8, 8, (3, 3), use_bias=False, kernel_init=lambda *_: jnp.array(W), rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
        )
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def step(model, optimiser, x):
        optimiser.update(model, nnx.grad(lambda model: jnp.mean(jnp.sin(model(x))))(model))

    with jax.default_device(jax.devices("cpu")[0]):
        stock, optimiser = build()
        nnx.jit(step)(stock, optimiser, X)
    fast = {
        "eager": jcc.accelerate(step),
        "jit inside": jcc.accelerate(nnx.jit(step)),
        "jit outside": nnx.jit(jcc.accelerate(step)),
    }[order]
    model, optimiser = build()
    fast(model, optimiser, X)
    assert_trees_close(nnx.state(model), nnx.state(stock))
    with jcc.options(implementation="cuda"), pytest.raises(jcc.UnsupportedError):
        fast(model, optimiser, X)
