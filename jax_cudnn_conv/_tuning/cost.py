"""A rough model of a plan's time, which ranks forms and tells a good result from a bad one."""

import math

from .._backends import cuda
from .._base.errors import UnsupportedError
from .._passes.conv import ROLES
from .._passes.geometry import FULL_TILE
from .._passes.problem import Problem, SizedPass
from .._rewrites.table import Form
from .plan import Plan

# An H100's. On a slower GPU more results look bad, which costs tuning time but no speed.
_BYTES_PER_SECOND = 2.7e12
_FLOPS_BY_ITEMSIZE = {2: 5e14, 4: 2e14, 8: 3e13}
_BEST_OVER_TYPICAL = 1.4  # The rate of arithmetic in a large, regular problem.
_LAUNCH_SECONDS = 3e-6
_UNALIGNED_SLOWDOWN = 3
_CYCLES_PER_SECOND = 1.65e9
_HALO_START_SECONDS = 7e-6  # To load the kernel's weights, or to merge the sums of its gradient.
_HALO_OVER_MODEL = 1.1


def streaming(problem: SizedPass) -> float:
    """Seconds to read each operand and write each result once."""
    return problem.traffic / _BYTES_PER_SECOND


def launch_seconds(form: Form) -> float:
    return (1 + len(form)) * _LAUNCH_SECONDS


def output_bytes(problem: Problem) -> int:
    return problem.bytes(ROLES[problem.op][2])


def overhead(problem: Problem, plan: Plan) -> float:
    """Seconds for all that a plan does outside its back end's call."""
    moved, launches = 2 * plan.copied_bytes(problem), len(plan.form)
    # The kernel's reordering, which joins any rewrite's copy.
    if plan.backend == "cudnn" and not plan.form:
        moved, launches = 2 * problem.bytes("w"), 1
    if (epilogue := problem.pass_.epilogue) and not plan.fused:
        moved += output_bytes(problem) * (2 + epilogue.residual - epilogue.moments)
        launches += 1
    return moved / _BYTES_PER_SECOND + launches * _LAUNCH_SECONDS


def estimate(problem: Problem, form: Form = (), at_best: bool = False) -> float:
    """Seconds on cuDNN, without any epilogue, to within a small factor."""
    plan = Plan("cudnn", form, fused=False)
    inner = plan.problems(problem)[-1]
    ins, outs = inner.group_channels
    reduced, produced = (outs, ins) if inner.op == "dgrad" else (ins, outs)
    idle = max(1, FULL_TILE / produced) * max(1, FULL_TILE / 2 / reduced)
    flops = _FLOPS_BY_ITEMSIZE[8 if inner.exact else inner.dtype.itemsize]
    flops *= _BEST_OVER_TYPICAL if at_best else 1
    seconds = max(inner.flops * idle / flops, inner.bytes() / _BYTES_PER_SECOND)
    return seconds * (1 if inner.is_aligned else _UNALIGNED_SLOWDOWN) + _copying(problem, plan)


def _copying(problem: Problem, plan: Plan) -> float:
    return 2 * plan.copied_bytes(problem) / _BYTES_PER_SECOND + launch_seconds(plan.form)


def _cudnn_over_estimate(problem: Problem) -> float:
    if problem.geometry.taps == 1:
        return 1
    if problem.op == "wgrad" and max(problem.geometry.dilation) > 1:  # Its favourites may be ten times off.
        return 2
    return 1.35 if math.prod(problem.group_channels) <= FULL_TILE**2 else 0.8


def halo_over_cudnn(problem: Problem, form: Form, cudnn_form: Form = (), spared_images: int = 0) -> float:
    """The time of our halo kernel as a multiple of cuDNN's, or infinity beyond its limits.

    With cuDNN, other passes would move `spared_images` more arrays of the input's size.
    """
    plan, epilogue = Plan("cuda", form, fused=False), problem.pass_.epilogue
    try:
        needs = cuda.kernel_call(*plan.inner(problem), "halo").check(problem.options.workspace_limit)
    except UnsupportedError:
        return math.inf
    longest = max(needs.cycles / _CYCLES_PER_SECOND, streaming(plan.problems(problem)[-1]))
    seconds = _HALO_OVER_MODEL * longest + _HALO_START_SECONDS + needs.workspace / _BYTES_PER_SECOND
    on_cudnn = estimate(problem, cudnn_form) * _cudnn_over_estimate(problem)
    on_cudnn += spared_images * problem.bytes("x") / _BYTES_PER_SECOND
    if epilogue.moments or (epilogue and problem.geometry.taps > 1):  # They cost cuDNN about one more pass.
        on_cudnn += output_bytes(problem) / _BYTES_PER_SECOND
    return (seconds + _copying(problem, plan)) / on_cudnn
