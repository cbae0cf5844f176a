"""When a depthwise convolution runs as a sliding window, and how it is cut up: cpp/kernels/sliding.cuh."""

from ..._passes.problem import Problem
from .tiling import RESIDENT_BLOCKS, Tiling, ceil_div

_WINDOWS = {(3, 1), (5, 1), (7, 1), (3, 2), (5, 2)}  # Kernel sizes with their strides.
_CHANNELS_PER_THREAD = 2
_MOST_LANES = 64
_BAND_COUNTS = (*range(1, 16), *(2**i for i in range(4, 16)))


def applies(problem: Problem) -> bool:
    epilogue = problem.pass_.epilogue
    return (
        problem.geometry.square_window in _WINDOWS
        and problem.channels_in % _CHANNELS_PER_THREAD == 0
        and not (epilogue.residual or (epilogue.moments and problem.op != "fprop"))
    )


def _divide(problem: Problem, units: int, resident_blocks: int, reduces: bool) -> tuple[Tiling, int, int]:
    """The tiling, the blocks along the rows, and the rows in a band, for a `Window` of so many units."""
    itemsize, taps, stride = (
        problem.dtype.itemsize,
        problem.geometry.kernel_size[0],
        problem.geometry.strides[0],
    )
    tiling = Tiling.of(problem.channels_in, itemsize, _CHANNELS_PER_THREAD * itemsize, _MOST_LANES)
    resident = tiling.blocks_in(resident_blocks / RESIDENT_BLOCKS)
    height, width = (
        ceil_div(axis.size + axis.before % stride, stride) if problem.op == "dgrad" else axis.output
        for axis in problem.geometry.axes
    )
    columns = problem.batch * ceil_div(width, units)

    def blocks(rows: int) -> int:
        return ceil_div(columns * ceil_div(height, rows), tiling.block_rows)

    def steps(rows: int) -> int:
        """Short bands fill the last wave better, but each has to read its way in."""
        return ceil_div(blocks(rows), resident) * (rows + ceil_div(taps, stride) + 1)

    rows = min((ceil_div(height, count) for count in _BAND_COUNTS), key=steps)
    # Each block of a reduction has a part to merge, so few take turns. Otherwise many balance better.
    return tiling, min(blocks(rows), resident if reduces else tiling.blocks_in(32)), rows


def division(problem: Problem) -> tuple[Tiling, int, int]:
    taps, stride = problem.geometry.kernel_size[0], problem.geometry.strides[0]
    wide = stride == 1 and (taps == 5 or (taps == 3 and problem.dtype.itemsize == 2))
    reduces = problem.op == "wgrad" or problem.pass_.epilogue.moments
    return _divide(problem, 8 if wide else 4, 2 if taps == 3 else 1, reduces)


def backward_division(dgrad: Problem) -> tuple[Tiling, int, int]:
    """For cpp/kernels/sliding_backward.cu."""
    return _divide(dgrad, 8 // dgrad.geometry.strides[0], 1, reduces=True)
