"""The GPU that plans are made for, and the versions of the libraries that run on it."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from .._base.errors import UnsupportedError
from . import native

LEAST_CUDNN = 91200
LEAST_ARCHITECTURE = 75
_NEWEST_CUDA = 13

_program_devices = contextvars.ContextVar[Sequence[Any]]("program_devices", default=())


class UnsuitableGpuError(UnsupportedError):
    """The GPU, or the CUDA or cuDNN that JAX has loaded, is not one that the native code runs on."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    model: str
    architecture: int  # 90 for sm90.
    cores: int
    cudnn: int  # 91900 for 9.19.0.
    ordinal: int = 0


def version_text(cudnn: int) -> str:
    return f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"


def check_versions(cudnn: int, cuda: int, architecture: int, built_for: int) -> None:
    """A driver runs the code of an earlier CUDA too, but not that of a later one."""
    if not built_for // 1000 <= cuda // 1000 <= _NEWEST_CUDA:
        raise UnsuitableGpuError(
            f"jax_cudnn_conv was built for CUDA {built_for // 1000}, but JAX loaded CUDA {cuda // 1000}. "
            "Install 'jax[cuda13]' in place of any other CUDA plugin, build with nvcc 12.8 or 12.9 as "
            "docs/installation.md says, or use implementation='xla'."
        )
    if cudnn < LEAST_CUDNN or architecture < LEAST_ARCHITECTURE:
        raise UnsuitableGpuError(
            f"jax_cudnn_conv needs cuDNN {version_text(LEAST_CUDNN)} or a later 9.x, and a GPU from "
            f"sm{LEAST_ARCHITECTURE} on; JAX loaded cuDNN {version_text(cudnn)} on sm{architecture}. "
            "Upgrade 'jax[cuda13]' or 'jax[cuda12]', or use implementation='xla'."
        )


@contextlib.contextmanager
def planning_for(devices: Sequence[Any]) -> Iterator[None]:
    """Names the devices of the program that is being lowered, if known. They may include other processes'."""
    token = _program_devices.set(devices or _program_devices.get())
    try:
        yield
    finally:
        _program_devices.reset(token)


def threads(count: int) -> concurrent.futures.ThreadPoolExecutor:
    """New threads that plan for the same devices. They have none of the caller's trace, mesh or options."""
    return concurrent.futures.ThreadPoolExecutor(
        count, "jax_cudnn_conv", _program_devices.set, (_program_devices.get(),)
    )


@functools.cache
def _local_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def cuda_devices() -> list[Any]:
    """This process's GPUs among the program's devices. Outside a program, the default GPU."""
    local = _local_devices()
    for wanted in (_program_devices.get(), [jax.default_device.value]):
        if devices := [device for device in wanted if device in local]:
            return devices
    return local[:1]


def cuda_device() -> Any:
    """The device that plans are made on, or None."""
    return next(iter(cuda_devices()), None)


@functools.cache
def _describe(device: Any) -> Gpu:
    library = native.extension().cudnn_library
    try:
        cudnn, cuda, _ = library()
    except RuntimeError as error:
        raise UnsuitableGpuError(f"{error}. Install 'jax[cuda13]', or use implementation='xla'.") from None
    architecture = int(device.compute_capability.replace(".", ""))
    check_versions(cudnn, cuda, architecture, native.extension().built_for_cuda())
    return Gpu(device.device_kind, architecture, device.core_count, cudnn, device.local_hardware_id)


def gpu() -> Gpu | None:
    """The GPU that plans are made on. None where a program is lowered for a GPU that is not at hand."""
    device = cuda_device()
    return None if device is None else _describe(device)
