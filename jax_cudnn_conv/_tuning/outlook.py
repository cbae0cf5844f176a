"""What a strategy may ask while tracing: which passes our kernels take on the GPU planned for, and how well.

That GPU is the one that the options name, or else the default device. Off a GPU every answer is no.
"""

import dataclasses
import math
from typing import Any

from .._backends import cuda, hardware
from .._base import gpus
from .._base.gpus import Gpu
from .._base.options import Options
from .._passes.base import Pass
from .._passes.conv import ROLES, ConvPass
from .._passes.problem import Problem
from . import cost, dispatch, forms

_IMAGES_IN_THE_CACHE = 8  # A pass and its neighbours stream several at once.


def is_native(options: Options) -> bool:
    """Whether the trace is for a GPU that native code runs on."""
    return not dispatch.why_not_native(options, dispatch.planned_platform(options))


def planned_gpu(options: Options) -> Gpu:
    """Off a GPU, or with a forced route, the one that stands for any."""
    is_known = options.gpu or (not options.implementation and is_native(options))
    return hardware.target(options) if is_known else gpus.ANY


def _has_own_kernels(options: Options) -> bool:
    return options.implementation == "cuda" or (not options.implementation and is_native(options))


def has_kernel(pass_: Pass, *operands: Any) -> bool:
    """Whether one kernel of ours takes this pass. An operand needs a shape and a dtype, or is None."""
    present = [operand for operand in operands if operand is not None]
    if not _has_own_kernels(pass_.options) or dispatch.why_no_plan(pass_, present):
        return False
    problem = dispatch.problem_of(pass_, present)
    return bool(cuda.offers(problem.pass_, problem.operands))


def rounds_as_it_loads(conv: ConvPass, x: Any, kernel: Any) -> bool:
    """Whether a kernel of ours takes this fprop of a half type with its weights in float32."""
    is_planned = _has_own_kernels(conv.options) and not dispatch.why_no_plan(conv, [x, kernel])
    return is_planned and bool(cuda.offers(conv, [x, kernel]))


def outgrows_cache(options: Options, image: Any) -> bool:
    """Whether an image goes through memory between two passes, so that joining them saves traffic."""
    if options.implementation or not is_native(options):
        return False
    # Rounded down to a power of two, as the sizes of images tend to be.
    least = 1 << (planned_gpu(options).l2_cache // _IMAGES_IN_THE_CACHE).bit_length() >> 1
    return math.prod(image.shape) * image.dtype.itemsize >= least


def _is_large_dense_window(problem: Problem, x: Any) -> bool:
    is_dense_window = problem.geometry.taps > 1 and problem.group_channels[0] > 1
    return is_dense_window and problem.size("y") > 0 and outgrows_cache(problem.options, x)


def _own_over_cudnn(problem: Problem, spared_images: float = 0) -> float:
    return min(cost.own_over_cudnn(problem, spared_images=spared_images).values(), default=math.inf)


def favours_own_kernels(conv: ConvPass, x: Any, kernel: Any, spared_images: int = 0) -> bool:
    """Whether our kernels are expected to beat cuDNN over the three passes of this fprop.

    With cuDNN, other passes would move `spared_images` more arrays of x's size for each of the three.
    """
    problem = Problem.of(conv, x, kernel)
    if not _is_large_dense_window(problem, x):
        return False
    passes = [dataclasses.replace(problem, pass_=conv.bare(op)) for op in ROLES]
    return sum(_own_over_cudnn(one, spared_images) for one in passes) < len(passes)


def favours_own_pass(conv: ConvPass, op: str, x: Any, kernel: Any, spared_images: float) -> bool:
    """The same for one of the three."""
    problem = Problem.of(conv, x, kernel)
    one = dataclasses.replace(problem, pass_=conv.bare(op))
    return _is_large_dense_window(problem, x) and _own_over_cudnn(one, spared_images) < 1


def favours_adding_in_dgrad(conv: ConvPass, x: Any, kernel: Any) -> bool:
    """Whether our kernel is expected to beat cuDNN at this fprop's dgrad, with a residual."""
    problem = Problem.of(conv, x, kernel)
    if not _is_large_dense_window(problem, x):
        return False
    return _own_over_cudnn(dataclasses.replace(problem, pass_=conv.adding_dgrad)) < 1


def favours_joining(joined: Pass, conv: ConvPass, *operands: Any) -> bool:
    """Whether one kernel should beat this fprop at its best, and a pass that reads its result again."""
    problem = Problem.of(conv, *operands[:2])
    if not (outgrows_cache(conv.options, problem.results[0]) and has_kernel(joined, *operands)):
        return False
    together = min(cost.modelled_kernels(dispatch.problem_of(joined, operands)).values())
    reading = problem.bytes("y") / cost.gpu_of(problem).bandwidth
    in_forms = [cost.on_cudnn(problem, form) for form in forms.ranked(problem)]
    return together < min(*in_forms, *cost.modelled_kernels(problem).values(), math.inf) + reading
