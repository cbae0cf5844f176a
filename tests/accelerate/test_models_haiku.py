"""accelerate of Haiku's transformed functions."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from support.models import X, filled, is_fused, operations
from support.programs import assert_trees_close, no_tf32, random  # noqa: F401

import jax_cudnn_conv as jcc

KEY = jax.random.key(0)


def with_batch_norm(x, train=True):
    y = hk.Conv2D(8, 3, with_bias=False)(x)
    return jax.nn.relu(hk.BatchNorm(True, True, 0.9)(y, train))


def with_group_norm(x):
    return jax.nn.silu(hk.GroupNorm(2)(hk.Conv2D(8, 3)(x)))


def training(model):
    def loss(params, state, x):
        y, state = model.apply(params, state, None, x)
        return jnp.mean(jnp.sin(y)), state

    return jax.value_and_grad(loss, has_aux=True)


def test_values_state_and_gradients():
    plain = hk.transform_with_state(with_batch_norm)
    fast = jcc.accelerate(plain)
    assert type(fast) is hk.TransformedWithState and jcc.accelerate(fast) is fast
    params, state = jax.jit(fast.init)(KEY, X)
    assert is_fused(training(fast), params, state, X) and not operations(training(plain), params, state, X)
    assert_trees_close(*(jax.jit(training(model))(params, state, X) for model in (fast, plain)))


def test_without_state_and_without_a_key():
    plain = hk.transform(with_group_norm)
    fast = hk.without_apply_rng(jcc.accelerate(plain))
    params = filled(jax.eval_shape(fast.init, KEY, X))
    assert type(fast) is hk.Transformed and is_fused(fast.apply, params, X)
    assert_trees_close(jax.jit(fast.apply)(params, X), jax.jit(plain.apply)(params, None, X))


@pytest.mark.parametrize("transform", [hk.multi_transform, hk.multi_transform_with_state])
def test_several_functions(transform):
    plain = transform(
        lambda: (with_group_norm, {"same": with_group_norm, "negated": lambda x: -with_group_norm(x)})
    )
    fast = jcc.accelerate(plain)
    variables = filled(jax.eval_shape(fast.init, KEY, X))
    variables = variables if isinstance(variables, tuple) else (variables,)
    assert type(fast) is type(plain) and fast.apply.keys() == plain.apply.keys()
    assert all(is_fused(apply, *variables, None, X) for apply in fast.apply.values())


def test_resnet_is_fused():
    plain = hk.transform_with_state(lambda x: hk.nets.ResNet18(10)(x, is_training=True))
    x = jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.float32)
    params, state = jax.eval_shape(plain.init, KEY, x)
    assert is_fused(jcc.accelerate(plain).apply, params, state, None, x)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: hk.nets.ResNet(
            (1, 1, 1, 1), 10, channels_per_group=(16, 32, 32, 32), initial_conv_config={"output_channels": 8}
        )(x, is_training=True),
        pytest.param(
            lambda x: hk.nets.MobileNetV1(num_classes=10)(x, is_training=True), marks=pytest.mark.gpu
        ),
    ],
    ids=["ResNet", "MobileNetV1"],
)
@pytest.mark.gpu
def test_real_networks_give_the_plain_results(network):
    plain, x = hk.transform_with_state(network), random(8, 64, 64, 3)
    params, state = jax.jit(plain.init)(KEY, x)
    with jcc.options(search="heuristic"):
        actual = jax.jit(jcc.accelerate(plain).apply)(params, state, None, x)
    assert_trees_close(actual, jax.jit(plain.apply)(params, state, None, x))
