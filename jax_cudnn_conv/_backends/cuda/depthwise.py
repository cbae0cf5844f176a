"""Depthwise convolution on our own kernels."""

import math
from typing import Any

import numpy as np
from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.depthwise_backward import DepthwiseBackward
from ..._passes.geometry import Axis
from ..._passes.problem import Problem
from .. import native
from . import sliding
from .tiling import Route, Tiling, ceil_div, parts_within

_ACCESS_BYTES = 8
_MOST_LANES = 64
_STRIP = 8
_INDEX_LIMIT = 2**30  # The kernels count positions, weights and strips, but not elements, in 32 bits.
_DATA_WAVES = 32
_MOMENTS_WAVES = 4  # For a large problem. Each block leaves a part to merge.
_FILTER_WAVES = 1
_LEAST_STRIPS_PER_PART = 8


def _strips(problem: Problem) -> int:
    """As `Strips` in cpp/kernels/depthwise.cuh counts them."""
    *_, last = problem.geometry.axes
    *rows, width, _ = problem.shape("x" if problem.op == "dgrad" else "y")
    spacing = math.lcm(last.stride, last.dilation) if problem.op == "dgrad" else last.dilation
    return math.prod(rows) * min(spacing, width) * ceil_div(width, spacing * _STRIP)


def _tap_groups(problem: Problem) -> int:
    """How many threads share the taps of one channel in wgrad."""
    *_, last = problem.geometry.axes
    return problem.geometry.taps // last.kernel * ceil_div(last.kernel, {1: 7, 2: 5}.get(last.stride, 1))


def _check(problem: Problem) -> None:
    if problem.group_channels != (1, 1):
        raise UnsupportedError(
            "the only convolution among our kernels is the depthwise one, with groups equal to the input's "
            f"{problem.channels_in} channels; got groups={problem.geometry.groups}"
        )
    if problem.dtype == np.float64 or problem.pass_.wide:
        raise UnsupportedError("the depthwise kernels take float16, bfloat16 and float32, not float64")
    reaches = [
        axis.size + abs(axis.before) + abs(axis.after) + axis.extent + _STRIP * axis.stride * axis.dilation
        for axis in problem.geometry.axes
    ]
    *_, last = problem.geometry.axes
    step_bytes = last.stride * last.dilation * problem.channels_in * problem.dtype.itemsize
    rows = max(math.prod(problem.shape(role)[:-2]) for role in "xy")
    if max(*reaches, step_bytes, rows, problem.size("w"), _strips(problem)) >= _INDEX_LIMIT:
        raise UnsupportedError("the depthwise kernels need fewer than 2^30 rows, columns and weights")


def _division(problem: Problem) -> tuple[Tiling, int, int]:
    """The general kernels' tiling, their blocks along the rows, and wgrad's parts."""
    tiling = Tiling.of(problem.channels_in, problem.dtype.itemsize, _ACCESS_BYTES, _MOST_LANES)
    blocks = min(tiling.blocks_in(_DATA_WAVES), ceil_div(_strips(problem), tiling.block_rows))
    if problem.pass_.epilogue.moments:
        waves = _MOMENTS_WAVES if blocks == tiling.blocks_in(_DATA_WAVES) else 1
        blocks = min(blocks, tiling.blocks_in(waves))
    workers = tiling.blocks_in(_FILTER_WAVES) * tiling.block_rows
    parts = max(1, min(workers // _tap_groups(problem), _strips(problem) // _LEAST_STRIPS_PER_PART))
    return tiling, blocks, parts


def _axes(problem: Problem) -> np.ndarray:
    axes = [Axis(1)] * (3 - problem.geometry.rank) + list(problem.geometry.axes)
    return np.array(
        [(a.size, a.output, a.kernel, a.stride, a.before, a.dilation) for a in axes], np.int32
    ).ravel()


def route(problem: Problem) -> Route:
    _check(problem)
    epilogue, band = problem.pass_.epilogue, {}
    if sliding.applies(problem):
        tiling, blocks, rows = sliding.division(problem)
        parts, band = blocks, {"band_rows": np.int64(rows)}
    else:
        tiling, blocks, parts = _division(problem)
    workspace = 0
    if problem.op == "wgrad":
        parts = parts_within(problem.options.workspace_limit, parts, 4 * problem.size("w"))
        workspace = parts * 4 * problem.size("w")
    elif epilogue.moments:
        blocks = parts_within(problem.options.workspace_limit, blocks, 3 * 4 * problem.channels_in)
        workspace = blocks * 3 * 4 * problem.channels_in

    attributes = tiling.attributes(blocks, epilogue.activation) | {
        "axes": _axes(problem),
        "parts": np.int64(parts),
        "bias": epilogue.bias,
        "residual": epilogue.residual,
        "moments": epilogue.moments,
        **band,
    }
    name = f"depthwise_{problem.op}"

    def run(a: Array, b: Array, *addends: Array) -> list[Array]:
        operands = [a, b, *(v.astype(np.float32) if v.ndim == 1 else v for v in addends)]  # The bias.
        return native.call(name, problem.results, operands, attributes, workspace)

    return Route("cuda", run, name + " sliding" * bool(band), workspace)


def backward_route(pass_: DepthwiseBackward, *operands: Any) -> Route:
    problem = Problem.of(pass_.conv.bare("dgrad"), operands[0], operands[-1])
    _check(problem)
    tiling, blocks, rows = sliding.backward_division(problem)
    part_bytes = 4 * problem.size("w")
    blocks = parts_within(problem.options.workspace_limit, blocks, part_bytes)
    attributes = tiling.attributes(blocks, pass_.activation) | {
        "axes": _axes(problem),
        "band_rows": np.int64(rows),
    }

    def run(*operands: Array) -> list[Array]:
        return native.call(pass_.name, pass_.results(*operands), operands, attributes, blocks * part_bytes)

    return Route("cuda", run, pass_.name, blocks * part_bytes)
