"""The four passes of batch norm, on our own kernels."""

import math
from typing import Any

import numpy as np
from jax import Array

from ..._passes.activations import IDENTITY
from ..._passes.base import Pass
from .. import native
from .tiling import Route, Tiling, ceil_div, parts_within

_ACCESS_BYTES = 16
_MOST_LANES = 32
_ROWS_IN_FLIGHT = 4
_FLAGS = ("masked", "residual", "inplace", "gives_gradient")


def _pixels_per_row(pixels: int, channels: int, itemsize: int) -> int:
    """How many pixels make a row of whole wide accesses, if that divides the pixels."""
    wide = _ACCESS_BYTES // itemsize
    needed = wide // math.gcd(wide, channels)
    return 1 if pixels % needed else needed


def route(pass_: Pass, *operands: Any) -> Route:
    data, results = operands[0], pass_.results(*operands)
    pixels, channels, itemsize = math.prod(data.shape[:-1]), data.shape[-1], data.dtype.itemsize
    flags = {name: getattr(pass_, name, False) for name in _FLAGS}
    # A thread's columns share one value of the mask.
    pixels_per_row = 1 if flags["masked"] else _pixels_per_row(pixels, channels, itemsize)
    access_bytes = itemsize if flags["masked"] and operands[-1].shape == data.shape else _ACCESS_BYTES
    tiling = Tiling.of(channels * pixels_per_row, itemsize, access_bytes, _MOST_LANES)
    tiles = ceil_div(pixels // pixels_per_row, tiling.block_rows * _ROWS_IN_FLIGHT)
    blocks = min(tiles, tiling.blocks_in(1))

    workspace, aliases = None, {}
    if results[0].axes.has_space:
        aliases = {0: 0} if flags["inplace"] else {1: 0} if getattr(pass_, "owns_x", False) else {}
    else:
        part_bytes = results[0].shape[0] * tiling.columns * results[0].dtype.itemsize
        blocks = parts_within(pass_.options.workspace_limit, blocks, part_bytes)
        workspace = blocks * part_bytes
    attributes = tiling.attributes(blocks, getattr(pass_, "activation", IDENTITY)) | flags
    attributes["pixels_per_row"] = np.int64(pixels_per_row)

    def run(*operands: Array) -> list[Array]:
        return native.call(pass_.name, results, operands, attributes, workspace, input_output_aliases=aliases)

    return Route("cuda", run, pass_.name, workspace or 0)
