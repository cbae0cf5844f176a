"""From a pass and its operands' types to what runs it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._backends import cuda, hardware
from .._backends.protocol import Runner
from .._backends.table import BACKENDS
from .._base.errors import UnsupportedError, warn_once
from .._base.options import Options
from .._base.version import VERSION
from .._passes.base import Pass, has_symbolic_size
from .._passes.problem import SizedPass, sized
from . import choice
from .plan import Plan

_SYMBOLIC = "a shape is symbolic"
_SEARCHES_AT_ONCE = 64


class Decision(NamedTuple):
    """A pass as a function of its operands, with what `explain` says of it."""

    run: Runner
    reason: str
    route: str = "xla"
    plan: str = ""
    workspace: int = 0


def planned_platform(options: Options) -> str:
    """That of the GPU that the options name, or else the default device's."""
    if options.gpu:
        return "cuda"
    device = jax.default_device.value
    platform = getattr(device, "platform", device) or jax.default_backend()
    return "cuda" if platform == "gpu" and hardware.cuda_device() else platform


def why_not_native(options: Options, platform: str) -> str | None:
    """A missing extension raises, since that is a broken installation rather than an unsuitable machine."""
    forced = options.implementation
    if forced == "xla":
        return "implementation='xla'"
    if platform != "cuda":
        if forced:
            raise UnsupportedError(
                f"implementation={forced!r} needs an NVIDIA GPU, but this program is compiled for {platform}"
            )
        return "not on an NVIDIA GPU"
    try:
        hardware.target(options)
    except hardware.UnsuitableGpuError as error:
        if forced:
            raise
        warn_once(f"Everything runs on XLA, and is no faster than plain JAX: {error}")
        return str(error)
    return None


def fingerprint(pass_: Pass, platforms: Sequence[str]) -> str:
    """All that decides a plan, apart from the operands' types."""
    if "cuda" not in platforms or why_not_native(pass_.options, "cuda"):
        return f"{pass_!r} {VERSION}"
    gpu = hardware.target(pass_.options)
    return f"{pass_!r} {VERSION} {gpu.cudnn} {gpu.has_nvrtc}"


def why_no_plan(pass_: Pass, operands: Sequence[Any]) -> str | None:
    """Why no back end is asked about these operands, if none is."""
    if has_symbolic_size(operands):
        return _SYMBOLIC
    if any(0 in array.shape for array in (*operands, *pass_.results(*operands))):
        return "an array is empty"
    return None


def problem_of(pass_: Pass, operands: Sequence[Any]) -> SizedPass:
    """With the operands as kernels take them. A convolution's kernel has the type that it is rounded to."""
    types = [
        jax.ShapeDtypeStruct(operand.shape, (operands[0] if name == "w" else operand).dtype)
        for name, operand in pass_.named(operands).items()
    ]
    if type(pass_).for_kernels is not Pass.for_kernels:  # Even tracing nothing takes a millisecond.
        types = jax.eval_shape(pass_.for_kernels, *types)
    return sized(pass_, types)


def choose_ahead(passes: Iterable[tuple[Pass, Sequence[Any]]]) -> None:
    """Chooses the plans of a program's passes side by side. `decide` reports whatever fails."""
    with hardware.threads(_SEARCHES_AT_ONCE) as pool:
        for pass_, operands in passes:
            options = pass_.options
            # An exhaustive search would lose candidates to the others' share of its budget.
            if options.search == "exhaustive" or options.gpu or why_not_native(options, "cuda"):
                continue
            if not why_no_plan(pass_, operands):
                with jax.enable_x64(jax.enable_x64.value or operands[0].dtype == "float64"):
                    pool.submit(choice.choose, problem_of(pass_, operands))


def _run_arranged(pass_: Pass, run: Runner, *operands: Array) -> list[Array]:
    outs = run(*pass_.for_kernels(*operands))
    return [out.reshape(result.shape) for out, result in zip(outs, pass_.results(*operands))]


def _run_rounded(pass_: Pass, run: Runner, *operands: Array) -> list[Array]:
    named = pass_.named(operands)
    return run(*(named | {"w": named["w"].astype(operands[0].dtype)}).values())


def _needs_rounded_kernel(plan: Plan, problem: SizedPass, operands: Sequence[Any]) -> bool:
    """Only some of our kernels round a float32 one themselves. A rewrite's copy does so for nothing."""
    if problem.pass_.named(operands).get("w", operands[0]).dtype == problem.dtype:
        return False
    if plan.backend != "cuda" or plan.form:
        return True
    inner, types = plan.inner(problem)
    return plan.configuration not in cuda.offers(inner, operands[: len(types)])


def decide(pass_: Pass, platform: str, *operands: Any) -> Decision:
    if reason := why_not_native(pass_.options, platform):
        return Decision(pass_.cpu_twin if platform == "cpu" else pass_.twin, reason)
    if reason := why_no_plan(pass_, operands):
        if reason == _SYMBOLIC and (forced := pass_.options.implementation):
            raise UnsupportedError(f"implementation={forced!r} cannot run {pass_.name}: {reason}")
        return Decision(pass_.twin, reason)
    problem = problem_of(pass_, operands)
    plan, reason = choice.choose(problem)
    if plan == Plan("xla"):
        apart = functools.partial(
            pass_.apart, lambda part, *arrays: decide(part, platform, *arrays).run(*arrays)
        )
        return Decision(apart, reason)
    run: Runner = functools.partial(_run_arranged, pass_, plan.runner(problem))
    if _needs_rounded_kernel(plan, problem, operands):
        run = functools.partial(_run_rounded, pass_, run)
    return Decision(run, reason, BACKENDS[plan.backend].route, str(plan), plan.workspace)
