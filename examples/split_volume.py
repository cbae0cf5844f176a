"""Trains a 3D U-Net on a volume that is split over all devices, and compares its memory with one device's.

python -m examples.split_volume [--steps N] [--size N] [--width N] [--levels N]

To try it without GPUs, set JAX_NUM_CPU_DEVICES=8.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array, P
from jax.sharding import AxisType, NamedSharding
from tqdm import trange

import jax_cudnn_conv as jcc

OPTIMIZER = optax.adam(3e-3)
BALLS = 6


class UNet(nn.Module):
    """Stock Flax. Nothing in it knows of this package, or of devices."""

    width: int
    levels: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def block(x: Array, features: int, stride: int) -> Array:
            for step in (stride, 1):
                x = nn.Conv(features, (3, 3, 3), step, use_bias=False, dtype=self.dtype)(x)
                x = nn.leaky_relu(nn.InstanceNorm(dtype=self.dtype)(x))
            return x

        x, skips = block(x, self.width, 1), []
        for level in range(1, self.levels):
            skips.append(x)
            x = block(x, self.width << level, 2)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2), dtype=self.dtype)(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1], 1)
        return nn.Conv(1, (1, 1, 1), dtype=self.dtype)(x).astype(jnp.float32)


def scans(size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Noisy volumes with a few balls in them, each with the mask of those."""
    rng, grid = np.random.default_rng(0), np.indices((size,) * 3, sparse=True)
    while True:
        mask = np.zeros((size,) * 3, bool)
        for center in rng.uniform(0, size, (BALLS, 3)):
            mask |= sum((axis - at) ** 2 for axis, at in zip(grid, center)) < (size / 5) ** 2
        target = mask.astype(np.float32)[None, ..., None]
        yield target + rng.standard_normal(target.shape, np.float32), target


def train_step(model: nn.Module, state: Any, volume: Array, mask: Array) -> tuple[Any, Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(
        lambda params: optax.sigmoid_binary_cross_entropy(model.apply(params, volume), mask).mean()
    )(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def compiled_for(devices: Sequence[Any], model: nn.Module, state: Any, scan: Any) -> Any:
    """The step, with the volume's depth split among these devices and a copy of the state on each."""
    mesh = jax.make_mesh((len(devices),), ("depth",), (AxisType.Auto,), devices=devices)
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "depth"))
    step = jax.jit(partial(train_step, model), in_shardings=(whole, split, split), out_shardings=whole)
    return step.lower(state, *scan).compile()


def mebibytes(compiled: Any) -> float:
    """That one device needs. XLA gives every device the same program."""
    memory = compiled.memory_analysis()
    return (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2**20


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu, devices = jax.default_backend() == "gpu", jax.devices()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200 if on_gpu else 30)
    parser.add_argument("--size", type=int, help="side of the volume, which the devices must divide")
    parser.add_argument("--width", type=int, default=32 if on_gpu else 8, help="channels of the first level")
    parser.add_argument("--levels", type=int, default=3, help="how many resolutions the network has")
    args = parser.parse_args(argv)
    if min(args.steps, args.width, args.levels) < 1:
        parser.error("every number must be positive")
    unit = int(np.lcm(2 ** (args.levels - 1), len(devices)))
    size = -(-(128 if on_gpu else 48) // unit) * unit if args.size is None else args.size
    if size < 1 or size % unit:
        parser.error(
            f"--size must be a multiple of {unit}, for {args.levels} levels on {len(devices)} devices"
        )

    model = jcc.accelerate(UNet(args.width, args.levels, jnp.bfloat16 if on_gpu else jnp.float32))
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, unit, unit, unit, 1), np.float32))
    state, data = jax.device_get((params, OPTIMIZER.init(params))), scans(size)
    unsplit, step = (compiled_for(some, model, state, next(data)) for some in (devices[:1], devices))

    losses = []
    for _ in trange(args.steps, desc="training", leave=False, disable=None):
        state, loss = step(state, *next(data))
        losses.append(float(loss))
    print(
        f"A volume of {size} x {size} x {size}. Loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at the end"
    )
    print(f"{'unsplit':<12}{mebibytes(unsplit):10.1f} MiB")
    for device in devices:
        print(f"{device!s:<12}{mebibytes(step):10.1f} MiB")


if __name__ == "__main__":
    main()
