"""From a pass and its operands' types to what runs it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._backends import hardware
from .._backends.protocol import Runner
from .._backends.table import BACKENDS
from .._base.errors import UnsupportedError, logger
from .._base.version import VERSION
from .._passes.base import Pass, is_half
from .._passes.conv import ROLES, ConvPass
from .._passes.problem import Problem, sized
from . import choice, cost
from .plan import Plan

_HOPPER = 90
_LEAST_BYTES_TO_FAVOUR = 2**22  # A smaller image stays in the cache between two passes.


class Decision(NamedTuple):
    """A pass as a function of its operands, with what `explain` says of it."""

    run: Runner
    reason: str
    route: str = "xla"
    plan: str = ""
    workspace: int = 0


def default_platform() -> str:
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "cuda" if platform == "gpu" and hardware.cuda_device() else platform


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("Everything runs on XLA, and is no faster than plain JAX: %s", message)


def _why_not_native(pass_: Pass, platform: str) -> str | None:
    """A missing extension raises, since that is a broken installation rather than an unsuitable machine."""
    forced = pass_.options.implementation
    if forced == "xla":
        return "implementation='xla'"
    if platform != "cuda":
        if forced:
            raise UnsupportedError(
                f"implementation={forced!r} needs an NVIDIA GPU, but this program is compiled for {platform}"
            )
        return "not on an NVIDIA GPU"
    try:
        hardware.gpu()
    except hardware.UnsuitableGpuError as error:
        if forced:
            raise
        _warn_once(str(error))
        return str(error)
    return None


def fingerprint(pass_: Pass, platforms: Sequence[str]) -> str:
    """All that decides a plan, apart from the operands' types."""
    gpu = hardware.gpu() if "cuda" in platforms and not _why_not_native(pass_, "cuda") else None
    return f"{pass_!r} {VERSION} {gpu.cudnn if gpu else ''}"


def _is_large_and_native(conv: ConvPass, x: Any) -> bool:
    if math.prod(x.shape) * x.dtype.itemsize < _LEAST_BYTES_TO_FAVOUR or 0 in conv.geometry.output_size:
        return False
    return not (conv.options.implementation or _why_not_native(conv, default_platform()))


def has_joined_kernels(conv: ConvPass, x: Any) -> bool:
    """Whether, on the default device, a depthwise or 1x1 dgrad of ours can go back through a prologue."""
    if not (is_half(x.dtype) and _is_large_and_native(conv, x)):
        return False
    gpu = hardware.gpu()
    return conv.geometry.groups > 1 or (gpu is not None and gpu.architecture == _HOPPER)


def _may_use_halo(problem: Problem, x: Any) -> bool:
    is_dense_window = problem.geometry.taps > 1 and problem.group_channels[0] > 1
    return is_dense_window and problem.size("y") > 0 and _is_large_and_native(problem.pass_, x)


def favours_own_kernels(conv: ConvPass, x: Any, kernel: Any, spared_images: int = 0) -> bool:
    """Whether, on the default device, our halo kernels are expected to beat cuDNN over the three passes."""
    problem = Problem.of(conv, x, kernel)
    if not _may_use_halo(problem, x):
        return False
    passes = [dataclasses.replace(problem, pass_=conv.bare(op)) for op in ROLES]
    ratios = (cost.halo_over_cudnn(one, (), spared_images=spared_images) for one in passes)
    return sum(ratios) < len(passes)


def favours_adding_in_dgrad(conv: ConvPass, x: Any, kernel: Any) -> bool:
    """Whether our halo kernel is expected to beat cuDNN at this fprop's dgrad, with a residual."""
    problem = Problem.of(conv, x, kernel)
    if not _may_use_halo(problem, x):
        return False
    return cost.halo_over_cudnn(dataclasses.replace(problem, pass_=conv.adding_dgrad), ()) < 1


def _run_arranged(pass_: Pass, run: Runner, *operands: Array) -> list[Array]:
    outs = run(*pass_.for_kernels(*operands))
    return [out.reshape(result.shape) for out, result in zip(outs, pass_.results(*operands))]


def decide(pass_: Pass, platform: str, *operands: Any) -> Decision:
    if reason := _why_not_native(pass_, platform):
        return Decision(pass_.cpu_twin if platform == "cpu" else pass_.twin, reason)
    if any(jax.export.is_symbolic_dim(size) for operand in operands for size in operand.shape):
        if forced := pass_.options.implementation:
            raise UnsupportedError(f"implementation={forced!r} cannot run {pass_.name}: a shape is symbolic")
        return Decision(pass_.twin, "a shape is symbolic")
    if any(0 in array.shape for array in (*operands, *pass_.results(*operands))):
        return Decision(pass_.twin, "an array is empty")
    types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    problem = sized(pass_, jax.eval_shape(pass_.for_kernels, *types))
    plan, reason = choice.choose(problem)
    if plan == Plan("xla"):
        apart = functools.partial(
            pass_.apart, lambda part, *arrays: decide(part, platform, *arrays).run(*arrays)
        )
        return Decision(apart, reason)
    run = functools.partial(_run_arranged, pass_, plan.runner(problem))
    return Decision(run, reason, BACKENDS[plan.backend].route, str(plan), plan.workspace)
