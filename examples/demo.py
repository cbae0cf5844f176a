"""Trains a small convolutional autoencoder on photographs, and times its step beside plain JAX's.

python -m examples.demo [--images FOLDER] [--output out/demo.png] [--steps N] [--batch N] [--size N]
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from PIL import Image
from tqdm import trange

import jax_cudnn_conv as jcc
from examples.photographs import load_patches

WIDTHS = (3, 32, 64, 32)
SHRINKAGE = 2 ** (len(WIDTHS) - 1)
SHOWN, SHOWN_SIZE = 8, 160  # The network is all convolutions, so it takes any size.

Layer = Callable[[Array, Array, Array, bool, str | None], Array]
Params = list[tuple[Array, Array]]


def our_layer(x: Array, kernel: Array, bias: Array, up: bool, activation: str | None) -> Array:
    conv: Callable[..., Array] = jcc.conv_transpose if up else jcc.conv
    return conv(x, kernel, bias, strides=2, padding="SAME", activation=activation)


def plain_layer(x: Array, kernel: Array, bias: Array, up: bool, activation: str | None) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    if up:
        y = lax.conv_transpose(x, kernel, (2, 2), "SAME", dimension_numbers=layout, transpose_kernel=True)
    else:
        y = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout)
    return getattr(jax.nn, activation)(y + bias) if activation else y + bias


def initial_params() -> Params:
    """Strided convolutions down, then transposed ones up, whose kernels have the same shapes."""
    rng = np.random.default_rng(0)

    def layer(outer: int, inner: int, up: bool) -> tuple[np.ndarray, np.ndarray]:
        inputs = 4 * inner if up else 16 * outer
        kernel = rng.standard_normal((4, 4, outer, inner), np.float32) / inputs**0.5
        return kernel, np.zeros(outer if up else inner, np.float32)

    pairs = list(itertools.pairwise(WIDTHS))
    return jax.device_put([layer(*p, up=False) for p in pairs] + [layer(*p, up=True) for p in pairs[::-1]])


def reconstruct(layer: Layer, params: Params, images: Array) -> Array:
    x = (images - 0.5).astype(jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32)
    for index, (kernel, bias) in enumerate(params):
        up, last = index >= len(params) // 2, index == len(params) - 1
        x = layer(x, kernel.astype(x.dtype), bias.astype(x.dtype), up, None if last else "leaky_relu")
    return x.astype(jnp.float32) + 0.5


def train_step(layer: Layer, optimizer: Any, state: Any, images: Array) -> tuple[Any, Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((reconstruct(layer, p, images) - images) ** 2))(
        params
    )
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def step_ms(step: Callable[..., Any], state: Any, images: Array) -> float:
    def three_steps() -> float:
        start = time.perf_counter()
        jax.block_until_ready([step(state, images) for _ in range(3)])
        return time.perf_counter() - start

    three_steps()
    return 1e3 * statistics.median(three_steps() for _ in range(5)) / 3


def save_picture(path: Path, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Pairs, each an input with its reconstruction to the right, two pairs to a row."""
    pairs = np.pad(np.concatenate([inputs, outputs], 2), [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=1)
    sheet = np.vstack([np.hstack(row) for row in zip(pairs[::2], pairs[1::2])])
    Image.fromarray((sheet.clip(0, 1) * 255).round().astype(np.uint8)).save(path, "PNG")


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", help="a folder of photographs (default: scikit-image's)")
    parser.add_argument("--output", type=Path, default=Path("out/demo.png"), help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2000 if on_gpu else 1000)
    parser.add_argument("--batch", type=int, default=128 if on_gpu else 16)
    parser.add_argument("--size", type=int, default=128 if on_gpu else 32, help="side of a patch, in pixels")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.size) < 1 or args.size % SHRINKAGE:
        parser.error(f"--steps, --batch and --size must be positive, and --size a multiple of {SHRINKAGE}")
    output = args.output.expanduser()
    output = output / "demo.png" if output.is_dir() else output
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        patches = load_patches(32 * args.batch, args.size, args.images)
        shown = load_patches(SHOWN, SHOWN_SIZE, args.images, seed=1)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    batches = jax.device_put(np.split(patches, 32))

    optimizer, params = optax.adam(optax.cosine_decay_schedule(2e-3, args.steps)), initial_params()
    state = params, jax.jit(optimizer.init)(params)
    ours, plain = (jax.jit(partial(train_step, layer, optimizer)) for layer in (our_layer, plain_layer))
    print(
        f"What runs in one step on {jax.devices()[0].device_kind}:\n{jcc.explain(ours, state, batches[0])}\n"
    )

    losses = []
    for index in (progress := trange(args.steps, desc="training", unit="step")):
        state, loss = ours(state, batches[index % len(batches)])
        losses.append(loss)
        if index % 20 == 0:
            progress.set_postfix(loss=f"{loss:.5f}", refresh=False)
    print(f"Mean squared error: {losses[0]:.5f} at first, {losses[-1]:.5f} at the end")

    save_picture(output, shown, np.asarray(jax.jit(partial(reconstruct, our_layer))(state[0], shown)))
    print(f"Inputs beside their reconstructions: {output}")
    our_ms, plain_ms = (step_ms(step, state, batches[0]) for step in (ours, plain))
    print(f"One step: {our_ms:.2f} ms, and {plain_ms:.2f} ms in plain JAX ({plain_ms / our_ms:.2f}x)")


if __name__ == "__main__":
    main()
