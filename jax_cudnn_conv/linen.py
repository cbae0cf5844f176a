"""`flax.linen` with faster convolutions, norms and pools: change the import and nothing else.

Every name that is not listed here is Flax's own.
"""

import typing as _typing  # Any public name here would hide Flax's, as `Any` does.

from ._flax.linen import BatchNorm, Conv, ConvBatchNorm, ConvTranspose, GroupNorm, InstanceNorm
from ._flax.linen import nn as _stock
from ._flax.pooling import avg_pool, max_pool

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvBatchNorm",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "avg_pool",
    "max_pool",
]


def __getattr__(name: str) -> _typing.Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in dir(_stock) if not name.startswith("_"))})
