"""The ways to run a chain, one in each file.

A strategy has `takes(chain, operands)` and `run(chain, operands, run_chain)`, and may hand simpler chains to
`run_chain`. Fixed rules choose among them while tracing, since they keep different arrays for the backward
pass. Only the ways to run one pass are timed.
"""

from typing import Any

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
    recompute,
    upsampling,
)

# The first that takes a chain runs it.
_STRATEGIES: tuple[Any, ...] = (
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


def run_chain(chain: Chain, operands: Operands) -> Outcome:
    strategy = next(strategy for strategy in _STRATEGIES if strategy.takes(chain, operands))
    with labels.fused(chain.describe(operands), strategy.__name__.rpartition(".")[2].replace("_", " ")):
        return strategy.run(chain, operands, run_chain)
