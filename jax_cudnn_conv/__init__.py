"""Fast convolutions, norms and pools for JAX on NVIDIA GPUs."""

import importlib
from types import ModuleType

from ._accelerate.fuse import fuse
from ._accelerate.lax.general import conv_general_dilated
from ._accelerate.models import accelerate
from ._api.batch_norm import batch_norm
from ._api.conv import conv, conv_backward_data, conv_backward_filter, conv_transpose
from ._api.conv_batch_norm import conv_batch_norm
from ._api.explain import explain
from ._api.group_norm import group_norm
from ._api.pool import avg_pool, max_pool
from ._base.errors import UnsupportedError
from ._base.options import options
from ._base.version import VERSION

__version__ = VERSION
__all__ = [
    "UnsupportedError",
    "accelerate",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_batch_norm",
    "conv_general_dilated",
    "conv_transpose",
    "explain",
    "fuse",
    "group_norm",
    "max_pool",
    "options",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("linen", "nnx"):  # On first use, since they need Flax.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
