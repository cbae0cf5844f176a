"""The ways to run a chain, one in each file.

A strategy has `takes(chain, operands)` and `run(chain, operands, run_chain)`, and may hand simpler chains to
`run_chain`. Fixed rules choose among them while tracing, since they keep different arrays for the backward
pass. Only the ways to run one pass are timed.
"""

from typing import Any

from ..._passes.base import Axes
from ..._primitive.sharding import split_alike
from .. import labels
from ..chain import Chain, Operands, Outcome
from . import (
    epilogue,
    fold,
    gram,
    norm_on_cudnn,
    norm_passes,
    open_end,
    parts,
    pooling,
    prologue,
    recompute,
    split_channels,
    upsampling,
)

# The first that takes a chain runs it.
_STRATEGIES: tuple[Any, ...] = (
    prologue,
    parts,
    upsampling,
    open_end,
    pooling,
    epilogue,
    fold,
    gram,
    recompute,
    norm_on_cudnn,
    norm_passes,
)


def _evenly_split(chain: Chain, operands: Operands) -> Operands:
    """Under explicit axes, gathers a dimension that the devices would not divide after a window.

    A pass would do so too, but a hand-written backward pass would then give a gradient of another type.
    """
    windows = [link.geometry for link in (chain.conv, chain.pool) if link]
    batch = operands.inputs[0].shape[0]
    images = [(batch, *size, 1) for window in windows for size in (window.input_size, window.output_size)]
    values = [*operands.inputs, operands.residual, operands.mask]
    *inputs, residual, mask = split_alike([Axes.IMAGE] * len(values), values, images)
    return operands._replace(inputs=inputs, residual=residual, mask=mask)


def run_chain(chain: Chain, operands: Operands) -> Outcome:
    if split_channels.takes(chain, operands):
        return split_channels.run(chain, operands)
    operands = _evenly_split(chain, operands)
    strategy = next(strategy for strategy in _STRATEGIES if strategy.takes(chain, operands))
    with labels.fused(chain.describe(operands), strategy.__name__.rpartition(".")[2].replace("_", " ")):
        return strategy.run(chain, operands, run_chain)
