"""Checks an installation, and on a GPU times a few blocks: `python -m jax_cudnn_conv`."""

import argparse
import itertools
import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jaxlib

import jax_cudnn_conv as jcc

from ._backends import hardware, native
from ._base.options import current_options
from ._self_check.blocks import BLOCKS
from ._self_check.checks import CHECKS
from ._self_check.families import kernel_checks
from ._tuning import dispatch


def _describe() -> bool:
    """Prints the versions, and returns whether the native code is as this machine needs it."""
    print(f"jax_cudnn_conv {jcc.__version__}, JAX {jax.__version__}, jaxlib {jaxlib.__version__}, ", end="")
    print(f"Python {platform.python_version()}")
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in jax.local_devices()))
    try:
        print("native code:", native.extension().__file__)
        if gpu := hardware.gpu():
            print(f"cuDNN {hardware.version_text(gpu.cudnn)}: {native.extension().cudnn_library()[2]}")
            print("NVRTC:", compiler.nvrtc.version if (compiler := native.compiler()) else "missing")
    except jcc.UnsupportedError as error:
        print(f"native code: not loaded. {error}")
        return hardware.cuda_device() is None
    return True


def _check(checks: Mapping[str, Any]) -> bool:
    passed = True
    for name, check in checks.items():
        try:
            print(f"{name}: ok ({check.run()})")
        except (AssertionError, RuntimeError) as error:
            print(f"{name}: FAILED. {error}")
            passed = False
    return passed


def _compare_blocks(dtypes: Sequence[str]) -> bool:
    """Prints a table in Markdown, for a report."""
    print(
        "\n| block, with gradients | type | plain, ms | wrapped, ms | gain | difference |\n"
        + 6 * "|---"
        + "|"
    )
    passed = True
    for (name, block), dtype in itertools.product(BLOCKS.items(), dtypes):
        plain, wrapped, difference, agrees = block.run(dtype)
        verdict = f"{difference:.0e}" if agrees else f"{difference:.0e}, FAILED"
        print(
            f"| {name} | {dtype} | {plain:.2f} | {wrapped:.2f} | {plain / wrapped:.2f}x | {verdict} |",
            flush=True,
        )
        passed &= agrees
    return passed


def main() -> int:
    argparse.ArgumentParser("python -m jax_cudnn_conv", description=__doc__).parse_args()
    if not _describe():
        return 1
    passed = _check(CHECKS)
    if dispatch.planned_platform(current_options()) == "cuda" and (gpu := hardware.gpu()):
        passed &= _check(dict(kernel_checks()))
        passed &= _compare_blocks(["float32", "bfloat16" if gpu.architecture >= 80 else "float16"])
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
