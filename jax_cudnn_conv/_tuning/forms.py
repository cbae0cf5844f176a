"""The forms into which a problem can be rewritten, ranked by a rough model of cuDNN's speed."""

import itertools
import math
from collections.abc import Iterable, Iterator

from .._backends.cuda.tiling import ceil_div
from .._backends.cudnn import cudnn_matmul
from .._passes.conv import ROLES
from .._passes.problem import Problem
from .._rewrites.pixel_blocks import PixelBlocks
from .._rewrites.rewrites import AsFprop, ExplicitPadding, MergeGroups, PadChannels, Rewrite
from .._rewrites.unfold import Unfold
from .plan import Plan

Form = tuple[Rewrite, ...]

# An H100's. The model only ranks forms and bounds the search, so other GPUs need no figures of their own.
_BYTES_PER_SECOND = 2.7e12
_FLOPS_BY_ITEMSIZE = {2: 5e14, 4: 2e14, 8: 3e13}
_LAUNCH_SECONDS = 3e-6
FULL_TILE = 64  # Fewer channels than this leave part of a tensor-core tile idle.
_UNALIGNED_SLOWDOWN = 3
_MOST_FOLDED_PIXELS = 32
_LEAST_HEAVY_KERNEL_BYTES = 2**18
_MOST_COPIES_PER_KERNEL = 4


def is_aligned(problem: Problem) -> bool:
    return not any(channels % problem.aligned_channels for channels in problem.group_channels)


def launch_seconds(form: Form) -> float:
    return (1 + len(form)) * _LAUNCH_SECONDS


def overhead(problem: Problem, plan: Plan) -> float:
    """Seconds for all that a plan does outside cuDNN's call."""
    moved, launches = 2 * plan.copied_bytes(problem), len(plan.rewrites)
    # The kernel's reordering, which joins any rewrite's copy.
    if plan.route == "cudnn" and not plan.rewrites:
        moved, launches = 2 * problem.bytes("w"), 1
    if (epilogue := problem.pass_.epilogue) and not plan.fused:
        moved += output_bytes(problem) * (2 + epilogue.residual - epilogue.moments)
        launches += 1
    return moved / _BYTES_PER_SECOND + launches * _LAUNCH_SECONDS


def estimate(problem: Problem, form: Form = ()) -> float:
    """Seconds, to within a small factor."""
    plan = Plan("cudnn", form, fused=False)
    inner = plan.problems(problem)[-1]
    ins, outs = inner.group_channels
    reduced, produced = (outs, ins) if inner.op == "dgrad" else (ins, outs)
    idle = max(1, FULL_TILE / produced) * max(1, FULL_TILE / 2 / reduced)
    flops = _FLOPS_BY_ITEMSIZE[8 if inner.exact else inner.dtype.itemsize]
    seconds = max(inner.flops * idle / flops, inner.bytes() / _BYTES_PER_SECOND)
    copying = 2 * plan.copied_bytes(problem) / _BYTES_PER_SECOND + launch_seconds(form)
    return seconds * (1 if is_aligned(inner) else _UNALIGNED_SLOWDOWN) + copying


def _pixel_blocks(problem: Problem) -> Iterator[PixelBlocks]:
    geometry = problem.geometry
    *leading, stride = geometry.strides
    ones = (1,) * len(leading)
    narrow = min(problem.group_channels) < FULL_TILE
    folds = [2**i for i in range(_MOST_FOLDED_PIXELS.bit_length()) if 2**i <= geometry.output_size[-1]]
    for fold in folds if narrow else [1]:
        outputs = (*ones, fold)
        if narrow or geometry.strides == geometry.kernel_size:
            yield PixelBlocks((*leading, fold * stride), outputs)
            yield PixelBlocks((*ones, fold * stride), outputs)
        if narrow and problem.op != "dgrad":  # It adds a stride, which slows dgrad.
            yield PixelBlocks((*ones, 1), outputs)


def _merged_groups(problem: Problem) -> Iterator[MergeGroups]:
    groups, channels = problem.geometry.groups, min(problem.group_channels)
    if channels < FULL_TILE and not problem.pass_.isolated_groups:
        counts = [n for n in range(2, min(groups, ceil_div(4 * FULL_TILE, channels)) + 1) if groups % n == 0]
        yield from map(MergeGroups, counts)


def kernel_outweighs(problem: Problem, channels: int) -> bool:
    """Whether the kernel is large, and not much smaller than so many channels for each tap of each output."""
    geometry, outputs = problem.geometry, problem.pixels("y")
    return (
        geometry.groups == 1 < geometry.taps
        and is_aligned(problem)
        and problem.bytes("w") >= _LEAST_HEAVY_KERNEL_BYTES
        and outputs * geometry.taps * channels < _MOST_COPIES_PER_KERNEL * problem.size("w")
    )


def _forms(problem: Problem) -> Iterator[Form]:
    rewrites = _pixel_blocks(problem) if problem.geometry.groups == 1 else _merged_groups(problem)
    useful = (r for r in rewrites if not isinstance(r, PixelBlocks) or math.prod(r.inputs + r.outputs) > 1)
    for form in itertools.chain([()], ((rewrite,) for rewrite in useful)):
        yield form
        if not is_aligned(form[0].inner(problem) if form else problem):
            yield (*form, PadChannels())
    if problem.op == "dgrad" and max(problem.geometry.strides) == 1 and not cudnn_matmul.applies(problem):
        yield from ((AsFprop(), *form) for form in _forms(AsFprop().inner(problem)))


def _within_limit(problem: Problem, forms: Iterable[Form]) -> list[Form]:
    limit = problem.options.workspace_limit
    return [form for form in forms if Plan("cudnn", form).copied_bytes(problem) <= limit]


def ranked(problem: Problem) -> list[Form]:
    """The forms of a problem without an epilogue whose copies fit the workspace limit, likeliest first."""
    crops = any(min(axis.before, axis.balanced().after) < 0 for axis in problem.geometry.axes)
    needed: Form = (ExplicitPadding(),) if crops else ()
    forms = [(*needed, *form) for form in _forms(needed[0].inner(problem) if crops else problem)]
    forms += [(Unfold(),)] * kernel_outweighs(problem, problem.channels_in)
    return sorted(_within_limit(problem, dict.fromkeys(forms)), key=lambda form: estimate(problem, form))


def last_resorts(problem: Problem) -> list[Form]:
    """Forms for when cuDNN has no engine for any other."""
    padded = any(map(any, problem.geometry.padding))
    forms: list[Form] = [(ExplicitPadding(),), (ExplicitPadding(), PadChannels())] if padded else []
    return _within_limit(problem, forms)


def output_bytes(problem: Problem) -> int:
    return problem.bytes(ROLES[problem.op][2])
