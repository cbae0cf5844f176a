"""The compiled extension, the GPU that it runs on, and calls into it."""

import dataclasses
import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax import Array

from .._base.errors import UnsupportedError

LEAST_CUDNN = 91200
LEAST_ARCHITECTURE = 75


def _load() -> Any:
    """The extension with its handlers registered, or the ImportError. Starts no backend."""
    try:
        module = importlib.import_module("jax_cudnn_conv._ext")
    except ImportError as error:
        return error
    jax.ffi.register_ffi_type("jcc_held_plans", module.held_plans_type(), platform="CUDA")
    for name, stages in module.handlers().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return module


_extension = _load()


def extension() -> Any:
    if isinstance(_extension, ImportError):
        raise UnsupportedError(
            f"jax_cudnn_conv in {Path(__file__).parents[1]} has no compiled extension ({_extension}). "
            "A source checkout hides an installed package: run from another folder, or install with "
            "`pip install -e .`. implementation='xla' runs without the extension."
        )
    return _extension


@dataclasses.dataclass(frozen=True)
class Gpu:
    model: str
    architecture: int  # 90 for sm90.
    cores: int
    cudnn: int  # 91900 for 9.19.0.
    ordinal: int = 0


def version_text(cudnn: int) -> str:
    return f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"


def check_versions(cudnn: int, cuda: int, architecture: int) -> None:
    if cuda // 1000 != 13 or cudnn < LEAST_CUDNN or architecture < LEAST_ARCHITECTURE:
        raise UnsupportedError(
            f"jax_cudnn_conv needs CUDA 13, cuDNN {version_text(LEAST_CUDNN)} or a later 9.x, and a GPU from "
            f"sm{LEAST_ARCHITECTURE} on; JAX loaded cuDNN {version_text(cudnn)} for CUDA {cuda // 1000} on "
            f"sm{architecture}. Install 'jax[cuda13]' in place of any other CUDA plugin, or use "
            "implementation='xla'."
        )


@functools.cache
def cuda_device() -> Any:
    """The device that plans are made on, or None."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


@functools.cache
def gpu() -> Gpu | None:
    """None where a program is lowered for a GPU that is not at hand."""
    device = cuda_device()
    if device is None:
        return None
    library = extension().cudnn_library
    try:
        cudnn, cuda, _ = library()
    except RuntimeError as error:
        raise UnsupportedError(f"{error}. Install 'jax[cuda13]', or use implementation='xla'.") from None
    architecture = int(device.compute_capability.replace(".", ""))
    check_versions(cudnn, cuda, architecture)
    return Gpu(device.device_kind, architecture, device.core_count, cudnn, device.local_hardware_id)


def call(
    target: str,
    results: Sequence[Any],
    operands: Sequence[Array],
    attributes: dict[str, Any],
    workspace: int | None = None,
    **layout: Any,
) -> list[Array]:
    """A custom call. A workspace is one more result, so XLA allocates it and the handler never has to."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    scratch = [] if workspace is None else [jax.ShapeDtypeStruct((workspace,), "uint8")]
    return list(jax.ffi.ffi_call(f"jcc_{target}", types + scratch, **layout)(*operands, **attributes))[
        : len(types)
    ]
