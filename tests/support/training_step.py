"""A first program: it needs only the package's own dependencies, and prints one line."""

import jax
import numpy as np

import jax_cudnn_conv as jcc

rng = np.random.default_rng(0)
images = rng.standard_normal((4, 16, 16, 8), np.float32)
kernels = list(0.1 * rng.standard_normal((2, 4, 4, 8, 16), np.float32))


def loss(kernels):
    code, _, _ = jcc.batch_norm(jcc.conv(images, kernels[0], strides=2, padding=1), activation="relu")
    return ((jcc.conv_transpose(code, kernels[1], strides=2, padding=1) - images) ** 2).mean()


@jax.jit
def step(kernels):
    value, gradients = jax.value_and_grad(loss)(kernels)
    return [kernel - 0.1 * gradient for kernel, gradient in zip(kernels, gradients)], value


kernels, before = step(kernels)
_, after = step(kernels)
assert after < before
print(f"One step on {jax.default_backend()} lowered the loss from {before:.3f} to {after:.3f}")
