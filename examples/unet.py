"""Trains a U-Net to denoise photographs, with in-place batch norm and with stock Flax, and compares them.

python -m examples.unet [--steps 300] [--batch 32] [--size 128] [--width 32] [--levels 3] [--images FOLDER]
"""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from tqdm import trange

from examples.photographs import load_patches
from jax_cudnn_conv import linen as jnn

NOISE = 0.1


class UNet(nn.Module):
    """Both variants have the same variables, so they start from the same point."""

    inplace: bool
    width: int
    levels: int
    dtype: Any

    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        layers: Any = jnn if self.inplace else nn

        def block(x: jax.Array, features: int, stride: int) -> jax.Array:
            for step in (stride, 1):
                x = layers.Conv(features, (3, 3), step, use_bias=False, dtype=self.dtype)(x)
                if self.inplace:
                    x = jnn.BatchNorm(False, activation="leaky_relu", inplace=True, dtype=self.dtype)(x)
                else:
                    x = nn.leaky_relu(nn.BatchNorm(False, dtype=self.dtype)(x))
            return x

        x, skips = block(noisy, self.width, 1), []
        for level in range(1, self.levels):
            skips.append(x)
            x = block(x, self.width << level, 2)
        for skip in reversed(skips):
            x = layers.ConvTranspose(skip.shape[-1], (2, 2), (2, 2), dtype=self.dtype)(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1], 1)
        return noisy + layers.Conv(3, (1, 1), kernel_init=nn.initializers.zeros, dtype=self.dtype)(x)


@dataclass(frozen=True)
class Run:
    losses: np.ndarray
    step_seconds: float
    temporary_bytes: int


def train(model: UNet, variables: Any, patches: np.ndarray, batch: int, steps: int, label: str) -> Run:
    optimizer, rng = optax.adam(1e-3), np.random.default_rng(0)

    def next_batch() -> tuple[jax.Array, jax.Array]:
        clean = rng.choice(patches, batch)
        noisy = clean + NOISE * rng.standard_normal(clean.shape, np.float32)
        return jax.block_until_ready(jax.device_put((noisy, clean)))

    def step(state: Any, noisy: jax.Array, clean: jax.Array) -> tuple[Any, jax.Array]:
        params, statistics, moments = state

        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            output, updated = model.apply(
                {"params": params, "batch_stats": statistics}, noisy, mutable="batch_stats"
            )
            return jnp.mean((output - clean) ** 2), updated["batch_stats"]

        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), statistics, moments), loss

    state = variables["params"], variables["batch_stats"], jax.jit(optimizer.init)(variables["params"])
    compiled = jax.jit(step).lower(state, *next_batch()).compile()
    losses, seconds = [], []
    for _ in trange(steps, desc=label, leave=False, disable=None):
        images = next_batch()
        began = time.perf_counter()
        state, loss = jax.block_until_ready(compiled(state, *images))
        seconds.append(time.perf_counter() - began)
        losses.append(float(loss))
    memory: Any = compiled.memory_analysis()
    return Run(np.array(losses), float(np.median(seconds)), memory.temp_size_in_bytes)


def main(argv: list[str] | None = None) -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300 if on_gpu else 100)
    parser.add_argument("--batch", type=int, default=32 if on_gpu else 8)
    parser.add_argument("--size", type=int, default=128 if on_gpu else 32, help="side of a patch, in pixels")
    parser.add_argument("--width", type=int, default=32 if on_gpu else 16, help="channels of the first level")
    parser.add_argument("--levels", type=int, default=3, help="how many resolutions the network has")
    parser.add_argument("--images", help="a folder of photographs (default: scikit-image's)")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.size, args.width, args.levels) < 1:
        parser.error("every number must be positive")
    if args.size % 2 ** (args.levels - 1):
        parser.error(f"--size must be a multiple of {2 ** (args.levels - 1)} for {args.levels} levels")
    try:
        patches = load_patches(16 * args.batch, args.size, args.images)
    except ValueError as error:
        parser.error(str(error))

    dtype = jnp.bfloat16 if on_gpu else jnp.float32
    stock, ours = (UNet(inplace, args.width, args.levels, dtype) for inplace in (False, True))
    variables = jax.jit(stock.init)(jax.random.key(0), patches[:1])
    runs = {
        label: train(model, variables, patches, args.batch, args.steps, label)
        for label, model in (("stock Flax", stock), ("in place", ours))
    }
    print(f"{jax.devices()[0].device_kind}, {jnp.dtype(dtype)}, {args.steps} steps")
    print(f"{'':12}{'ms a step':>12}{'temporary MiB':>16}{'first loss':>13}{'last loss':>12}")
    for label, run in runs.items():
        print(
            f"{label:12}{run.step_seconds * 1e3:12.2f}{run.temporary_bytes / 2**20:16.1f}"
            f"{run.losses[0]:13.5f}{run.losses[-1]:12.5f}"
        )


if __name__ == "__main__":
    main()
