"""From a pass and its operands' types to the route that runs it."""

from collections.abc import Sequence
from typing import Any

import jax

from .._backends import native
from .._backends.cuda import depthwise, norm_kernels
from .._backends.cudnn import cudnn_norm
from .._backends.protocol import Route
from .._base.errors import UnsupportedError, logger
from .._passes.base import Pass
from .._passes.conv import ConvPass
from .._passes.depthwise_backward import DepthwiseBackward
from .._passes.problem import Problem
from .._passes.whole_norm import WholeBackward, WholeForward, WholeInference
from . import choice
from .plan import route_of


def default_platform() -> str:
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "cuda" if platform == "gpu" and native.cuda_device() else platform


def fingerprint(pass_: Pass, platforms: Sequence[str]) -> str:
    """All that decides a plan, apart from the operands' types."""
    gpu = native.gpu() if "cuda" in platforms and pass_.options.implementation != "xla" else None
    return f"{pass_!r} {gpu.cudnn if gpu else ''}"


def _twin(pass_: Pass, platform: str, reason: str) -> Route:
    return Route("xla", pass_.cpu_twin if platform == "cpu" else pass_.twin, reason=reason)


def _native_norm(pass_: Pass, *operands: Any) -> Route:
    module = cudnn_norm if isinstance(pass_, WholeForward | WholeInference | WholeBackward) else norm_kernels
    try:
        if isinstance(pass_, DepthwiseBackward):
            return depthwise.backward_route(pass_, *operands)
        return module.route(pass_, *operands)
    except UnsupportedError as error:
        name = f"{pass_.name} of {operands[0].dtype} {operands[0].shape}"
        if forced := pass_.options.implementation:
            raise UnsupportedError(f"implementation={forced!r} cannot run {name}: {error}") from None
        logger.info("%s falls back to XLA: %s", name, error)
        return _twin(pass_, "cuda", str(error))


def route(pass_: Pass, platform: str, *operands: Any) -> Route:
    forced = pass_.options.implementation
    if forced == "xla":
        return _twin(pass_, platform, "implementation='xla'")
    if platform != "cuda":
        if forced:
            raise UnsupportedError(
                f"implementation={forced!r} needs an NVIDIA GPU, but this program is compiled for {platform}"
            )
        return _twin(pass_, platform, "not on an NVIDIA GPU")
    native.gpu()  # A broken installation is an error, never a quiet fall back to XLA.
    if any(0 in array.shape for array in (*operands, *pass_.results(*operands))):
        return _twin(pass_, platform, "an array is empty")
    if not isinstance(pass_, ConvPass):
        return _native_norm(pass_, *operands)
    problem = Problem.of(pass_, *operands[:2])
    plan, reason = choice.choose(problem)
    return route_of(plan, problem, reason)
