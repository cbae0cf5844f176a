"""From a pass and its operands' types to the route that runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from .._core.conv_pass import ConvPass
from .._core.depthwise_backward import DepthwiseBackward
from .._core.errors import UnsupportedError, logger
from .._core.norm_passes import CudnnBackward, CudnnForward, CudnnInference
from .._core.passes import Pass
from . import choice, cudnn_norm, depthwise, native, norm_kernels
from .plan import route_of
from .problem import Problem
from .route import Route


def default_platform() -> str:
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "cuda" if platform == "gpu" and native.cuda_device() else platform


def fingerprint(step: Pass, platforms: Sequence[str]) -> str:
    """All that decides a plan, apart from the operands' types."""
    gpu = native.gpu() if "cuda" in platforms and step.options.implementation != "xla" else None
    return f"{step!r} {gpu.cudnn if gpu else ''}"


def _twin(step: Pass, platform: str, reason: str) -> Route:
    run = functools.partial(step.twin, widen=platform == "cpu") if isinstance(step, ConvPass) else step.twin
    return Route("xla", run, reason=reason)


def _native_norm(step: Pass, *operands: Any) -> Route:
    module = cudnn_norm if isinstance(step, CudnnForward | CudnnInference | CudnnBackward) else norm_kernels
    try:
        if isinstance(step, DepthwiseBackward):
            return depthwise.backward_route(step, *operands)
        return module.route(step, *operands)
    except UnsupportedError as error:
        name = f"{step.name} of {operands[0].dtype} {operands[0].shape}"
        if forced := step.options.implementation:
            raise UnsupportedError(f"implementation={forced!r} cannot run {name}: {error}") from None
        logger.info("%s falls back to XLA: %s", name, error)
        return _twin(step, "cuda", str(error))


def route(step: Pass, platform: str, *operands: Any) -> Route:
    forced = step.options.implementation
    if forced == "xla":
        return _twin(step, platform, "implementation='xla'")
    if platform != "cuda":
        if forced:
            raise UnsupportedError(
                f"implementation={forced!r} needs an NVIDIA GPU, but this program is compiled for {platform}"
            )
        return _twin(step, platform, "not on an NVIDIA GPU")
    native.gpu()  # A broken installation is an error, never a quiet fall back to XLA.
    if any(0 in array.shape for array in (*operands, *step.results(*operands))):
        return _twin(step, platform, "an array is empty")
    if not isinstance(step, ConvPass):
        return _native_norm(step, *operands)
    problem = Problem.of(step, *operands[:2])
    plan, reason = choice.choose(problem)
    return route_of(plan, problem, reason)
