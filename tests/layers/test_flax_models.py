"""Whole models: initial values, checkpoints, training beside stock Flax, and the examples."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from support.flax_harness import OURS, SINGLE, STOCK, assert_same, normal
from support.programs import no_tf32  # noqa: F401

import jax_cudnn_conv as jcc
from examples import resnet, unet
from examples.photographs import load_patches


def test_linen_keys_names_and_checkpoints():
    class Model(nn.Module):
        layers: object

        @nn.compact
        def __call__(self, x):
            random = nn.initializers.uniform()
            x = self.layers.Conv(4, 3, bias_init=random)(x)
            x = self.layers.BatchNorm(
                False, scale_init=nn.with_partitioning(random, (None,)), bias_init=random
            )(x)
            return self.layers.ConvTranspose(2, 3, kernel_init=random, bias_init=random)(x)

    x, key = normal((2, 5, 3)), jax.random.key(0)
    ours, stock = (jax.jit(Model(modules["linen"]).init)(key, x) for modules in (OURS, STOCK))
    assert_same(ours, stock, 0)
    # Equal files load in both directions.
    assert serialization.to_bytes(ours) == serialization.to_bytes(stock)


def test_nnx_keys_and_checkpoints():
    random = nnx.initializers.uniform()

    def state(layers, fused=False):
        shared = dict(bias_init=random, rngs=nnx.Rngs(0))
        conv = dict(in_features=3, out_features=4, kernel_size=3, kernel_init=random)
        if fused:
            parts = [layers.ConvBatchNorm(**conv, scale_init=random, **shared)]
        else:
            parts = [
                layers.Conv(**conv, use_bias=False, **shared),
                layers.BatchNorm(4, scale_init=random, **shared),
            ]
        merged = {name: value for part in parts for name, value in nnx.state(part).items()}
        return merged, nnx.state(layers.ConvTranspose(4, 2, 3, **shared))

    stock, ours, fused = jax.jit(lambda: (state(nnx), state(jcc.nnx), state(jcc.nnx, fused=True)))()
    assert_same(ours, stock, 0)
    assert_same(fused, stock, 0)


def test_a_missing_flax_is_named():
    program = (
        "import sys; sys.modules['flax'] = None; import jax_cudnn_conv as jcc; print('imported'); jcc.nnx"
    )
    root = Path(jcc.__file__).parents[1]
    process = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert process.stdout.strip() == "imported"
    assert "pip install flax" in process.stderr.splitlines()[-1]


class Autoencoder(nn.Module):
    """A strided stem, an inverted residual block, and a transposed convolution back to the image."""

    fused: bool
    dtype: object

    @nn.compact
    def __call__(self, x):
        def unit(name, x, features, size, stride=1, groups=1, activation=None, residual=None):
            conv = dict(
                kernel_size=(size, size), strides=stride, feature_group_count=groups, dtype=self.dtype
            )
            if self.fused:
                layer = jcc.linen.ConvBatchNorm(
                    features, **conv, momentum=0.9, activation=activation, name=name
                )
                return layer(x, False, residual=residual)
            return TwoLayers(features, conv, activation, name=name)(x, residual)

        stem = unit("stem", x, 16, 3, stride=2, activation=nn.relu)
        x = unit("widen", stem, 64, 1, activation=nn.relu6)
        x = unit("depthwise", x, 64, 3, groups=64, activation=nn.relu6)
        x = unit("narrow", x, 16, 1, residual=stem)
        return (jcc.linen if self.fused else nn).ConvTranspose(3, (4, 4), (2, 2), dtype=self.dtype)(x)


class TwoLayers(nn.Module):
    features: int
    conv: dict
    activation: object

    @nn.compact
    def __call__(self, x, residual):
        conv = nn.Conv(self.features, **self.conv, use_bias=False)
        norm = nn.BatchNorm(False, momentum=0.9, dtype=conv.dtype)
        nn.share_scope(self, conv)
        nn.share_scope(self, norm)
        y = norm(conv(x)) if residual is None else norm(conv(x)) + residual
        return self.activation(y) if self.activation else y


def loss_curve(model, variables, batches):
    optimizer = optax.sgd(0.02, momentum=0.9)

    @jax.jit
    def step(params, statistics, moments, x):
        def loss_of(params):
            y, updated = model.apply({"params": params, "batch_stats": statistics}, x, mutable="batch_stats")
            return jnp.mean((y - x) ** 2), updated["batch_stats"]

        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), statistics, moments), loss

    state, losses = (
        (variables["params"], variables["batch_stats"], jax.jit(optimizer.init)(variables["params"])),
        [],
    )
    for x in batches:
        state, loss = step(*state, x)
        losses.append(float(loss))
    return np.array(losses)


def loss_curves(steps, batch, size, dtype):
    """Ours in `dtype` on the default device, and stock Flax's in float32 on the CPU, from one start."""
    batches = load_patches(steps * batch, size).reshape(steps, batch, size, size, 3) * 2 - 1
    stock = Autoencoder(False, jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        variables = jax.device_get(jax.jit(stock.init)(jax.random.key(0), batches[0]))
        expected = loss_curve(stock, variables, batches)
    return loss_curve(Autoencoder(True, dtype), variables, batches), expected


@pytest.mark.slow
def test_a_short_training_run_equals_flaxs():
    ours, stock = loss_curves(steps=20, batch=4, size=8, dtype=jnp.float32)
    assert stock[-5:].mean() < stock[0] / 2
    np.testing.assert_allclose(ours, stock, rtol=1e-3)


@pytest.mark.gpu
def test_a_bfloat16_training_run_follows_flaxs_loss_curve():
    ours, stock = (curve.reshape(-1, 20).mean(1) for curve in loss_curves(300, 16, 16, jnp.bfloat16))
    assert stock[-1] < stock[0] / 5
    np.testing.assert_allclose(ours, stock, rtol=0.01)


def timm_weights(bottleneck):
    """A stem and two stages of one block, named and laid out as in timm's files."""
    rng, weights = np.random.default_rng(0), {}

    def add(conv, norm, c_in, c_out, size):
        weights[f"{conv}.weight"] = rng.normal(size=(c_out, c_in, size, size)) / (size * c_in**0.5)
        weights.update(
            {f"{norm}.{name}": rng.normal(size=c_out) for name in ("weight", "bias", "running_mean")}
        )
        weights.update(
            {f"{norm}.running_var": rng.uniform(0.5, 2, c_out), f"{norm}.num_batches_tracked": np.ones(())}
        )

    add("conv1", "bn1", 3, 8, 7)
    for block, width in (("layer1.0", 8), ("layer2.0", 16)):
        for index, size in enumerate((1, 3, 1) if bottleneck else (3, 3), 1):
            add(f"{block}.conv{index}", f"{block}.bn{index}", 8 if index == 1 else width, width, size)
    add("layer2.0.downsample.0", "layer2.0.downsample.1", 8, 16, 1)
    weights.update({"fc.weight": rng.normal(size=(10, 16)), "fc.bias": rng.normal(size=10)})
    return {name: value.astype(np.float32) for name, value in weights.items()}


@pytest.mark.parametrize("bottleneck", [False, True])
def test_resnet_example_gives_flaxs_logits(bottleneck):
    weights = timm_weights(bottleneck)
    variables = resnet.convert(weights)
    assert len(jax.tree.leaves(variables)) == sum("num_batches" not in name for name in weights)
    config = {"input_size": [3, 16, 16], "crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.25] * 3}
    images = resnet.preprocess(resnet.load_photographs()[1], config)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = resnet.logits(resnet.StockConvBatchNorm, variables, images)
    assert expected.shape == (1, 10)
    assert_same(resnet.logits(jcc.linen.ConvBatchNorm, variables, images), expected, SINGLE)


@pytest.mark.slow
def test_unet_example_trains_as_stock_flax_does(capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        unet.main(["--steps", "10", "--batch", "8", "--size", "16", "--width", "8", "--levels", "2"])
    stock, ours = (np.array(row.split()[-4:], float) for row in capsys.readouterr().out.splitlines()[-2:])
    assert all(ours[:2] > 0)
    assert ours[3] < ours[2]
    np.testing.assert_allclose(ours[2:], stock[2:], rtol=0.02)
