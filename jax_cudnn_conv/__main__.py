"""Checks an installation: `python -m jax_cudnn_conv`."""

import argparse
import functools
import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

import jax_cudnn_conv as jcc

from ._backends import hardware, native

_X, _KERNEL, _CHANNELS = (2, 8, 8, 8), (3, 3, 8, 8), (8,)
_WINDOW: dict[str, Any] = {"padding": 1, "precision": "highest"}
_CHECKS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "conv": (functools.partial(jcc.conv, activation="elu", **_WINDOW), [_X, _KERNEL, _CHANNELS]),
    "conv, depthwise": (functools.partial(jcc.conv, groups=8, **_WINDOW), [_X, (3, 3, 1, 8)]),
    "conv_transpose": (functools.partial(jcc.conv_transpose, strides=2, **_WINDOW), [_X, _KERNEL]),
    "conv_backward_data": (
        functools.partial(jcc.conv_backward_data, input_shape=_X, **_WINDOW),
        [_X, _KERNEL],
    ),
    "conv_backward_filter": (
        functools.partial(jcc.conv_backward_filter, kernel_shape=_KERNEL, **_WINDOW),
        [_X, _X],
    ),
    "batch_norm": (functools.partial(jcc.batch_norm, activation="elu"), [_X, _CHANNELS, _CHANNELS]),
    "conv_batch_norm": (functools.partial(jcc.conv_batch_norm, **_WINDOW), [_X, _KERNEL, _CHANNELS]),
}
_TOLERANCE = 1e-4


def _describe() -> bool:
    """Prints the versions, and returns whether the native code is as this machine needs it."""
    print(f"jax_cudnn_conv {jcc.__version__}, JAX {jax.__version__}, jaxlib {jaxlib.__version__}, ", end="")
    print(f"Python {platform.python_version()}")
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in jax.local_devices()))
    try:
        print("native code:", native.extension().__file__)
        if gpu := hardware.gpu():
            print(f"cuDNN {hardware.version_text(gpu.cudnn)}: {native.extension().cudnn_library()[2]}")
    except jcc.UnsupportedError as error:
        print(f"native code: not loaded. {error}")
        return hardware.cuda_device() is None
    return True


def _check(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> str:
    """Compares a value and its gradients with the twin's, and returns the routes that ran."""

    def value_and_gradients(*operands: Any) -> list[Any]:
        out, pullback = jax.vjp(lambda *operands: jax.tree.leaves(function(*operands))[0], *operands)
        return [out, *pullback(jax.numpy.sin(out / 8))]

    operands = [
        np.random.default_rng(i).normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)
    ]
    got = jax.jit(value_and_gradients)(*operands)
    with jcc.options(implementation="xla"):
        want = jax.jit(value_and_gradients)(*operands)
    for ours, twin in zip(got, want):
        np.testing.assert_allclose(ours, twin, rtol=0, atol=_TOLERANCE * np.abs(twin).max(), equal_nan=False)
    return ", ".join(sorted({row.route for row in jcc.explain(value_and_gradients, *operands).rows}))


def main() -> int:
    argparse.ArgumentParser("python -m jax_cudnn_conv", description=__doc__).parse_args()
    if not _describe():
        return 1
    faults = 0
    for name, check in _CHECKS.items():
        try:
            print(f"{name}: ok ({_check(*check)})")
        except (AssertionError, RuntimeError) as error:
            print(f"{name}: FAILED. {error}")
            faults += 1
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
