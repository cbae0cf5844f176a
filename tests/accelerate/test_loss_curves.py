"""Accelerated networks learn to denoise photographs as the plain ones do, at sizes where our kernels run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jax_cudnn_conv as jcc
from benchmarks.runners.jax_networks import StockLayers
from examples.photographs import load_patches

STEPS, BATCH, SIZE, WINDOW = 300, 64, 64, 50


def resnet(layers, x):
    x = layers.conv_norm(x, 64, 3, 2, activation="relu")
    for block in range(3):
        y = layers.conv_norm(layers.conv_norm(x, 64, 1, activation="relu"), 64, 3, activation="relu")
        x = layers.conv_norm(y, 256, 1, activation="relu", residual=x if block else None)
    return layers.conv_transpose(x, 3, 2, 2)


def group_norm_unet(layers, x):
    def block(x):
        return layers.conv(layers.activate(layers.norm(x, "group"), "silu"), 64, 3)

    skip = block(layers.conv(x, 64, 3))
    x = layers.conv(skip, 64, 3, 2)
    x = layers.conv(layers.upsample(x + block(block(x))), 64, 3)
    return layers.conv(block(block(layers.concatenate(x, skip))), 3, 1)


class Model(nn.Module):
    network: object
    dtype: str

    @nn.compact
    def __call__(self, x):
        return self.network(StockLayers(self.dtype), x.astype(self.dtype))


def loss_curve(model, variables, patches):
    """The mean loss in each window of steps."""
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-4, STEPS))

    @jax.jit
    def step(params, moments, patches, index):
        for_batch, for_noise = jax.random.split(jax.random.key(index))
        clean = jax.random.choice(for_batch, patches, (BATCH,))
        noisy = clean + 0.2 * jax.random.normal(for_noise, clean.shape)

        def loss_of(params):
            output, _ = model.apply(variables | {"params": params}, noisy, mutable="batch_stats")
            return jnp.mean(jnp.square(output - clean))

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, loss

    params, moments, losses = variables["params"], jax.jit(optimizer.init)(variables["params"]), []
    for index in range(STEPS):
        params, moments, loss = step(params, moments, patches, index)
        losses.append(loss)
    return np.reshape(jax.device_get(losses), (-1, WINDOW)).mean(1)


def start(network, dtype):
    patches, model = jnp.asarray(load_patches(1024, SIZE)), Model(network, dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        variables = jax.device_get(jax.jit(model.init)(jax.random.key(0), np.zeros((1, SIZE, SIZE, 3))))
    return model, variables, patches


def wrapped_curve(model, variables, patches, dtype=None):
    with jcc.options(search="heuristic"):
        return loss_curve(jcc.accelerate(model, dtype=dtype), variables, patches)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("network", [resnet, group_norm_unet])
@pytest.mark.parametrize(
    ("dtype", "narrowed", "tolerance"),
    [("bfloat16", None, 0.05), ("float32", None, 0.02), ("float32", "bfloat16", 0.05)],
)
def test_the_loss_follows_the_plain_models(network, dtype, narrowed, tolerance):
    arguments = start(network, dtype)
    plain = loss_curve(*arguments)
    assert plain[-1] < plain[0] / 3
    np.testing.assert_allclose(wrapped_curve(*arguments, narrowed), plain, rtol=tolerance)
