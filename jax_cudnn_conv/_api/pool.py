"""Max pooling and average pooling."""

from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._base.errors import UnsupportedError
from .._base.options import current_options
from .._fusion import labels
from .._fusion.chain import Chain, Operands
from .._fusion.strategies import run_chain
from .._passes.geometry import Geometry
from .._passes.pool import MOST_MAX_POOL_TAPS, MaxPool, SumPool
from . import arguments
from .arguments import Ints, PaddingLike
from .conv_arguments import Layout, Window


def _checked(
    x: Any, window: Any, strides: Any, padding: Any, channels_first: bool
) -> tuple[Layout, Array, Geometry]:
    """The channels-last x, without what negative padding crops."""
    x = arguments.array("x", x)
    x = x.astype(arguments.float_type("x", x))
    rank = len(window) if np.ndim(window) else x.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(
            f"a pool takes 1 to 3 spatial dimensions; got window={window!r} and x of shape {x.shape}"
        )
    layout = Layout.of("x", x, "the window", rank + 2, channels_first)
    x, size = layout.data_in(x), arguments.integers("window", window, rank, 1)
    geometry = Window.of((*size, 1, 1), size if strides is None else strides, padding, 1, 1).forward(
        "x", x.shape[1:-1]
    )
    crops = [(max(-axis.before, 0), max(-axis.after, 0)) for axis in geometry.axes]
    x = x[:, *(slice(before, max(size - after, 0)) for size, (before, after) in zip(x.shape[1:], crops))]
    axes = [
        a._replace(size=size, before=max(a.before, 0), after=max(a.after, 0))
        for a, size in zip(geometry.axes, x.shape[1:])
    ]
    if Geometry.of(axes).output_size != geometry.output_size:
        raise ValueError(
            f"padding {geometry.padding} crops more than x's spatial size, {geometry.input_size}"
        )
    return layout, x, Geometry.of(axes)


def _run(pool: MaxPool | SumPool, x: Array) -> Array:
    if pool.options.implementation == "cudnn":
        raise UnsupportedError("pools do not run on cuDNN; use implementation='cuda' or None")
    return run_chain(Chain(pool.options, pool=pool), Operands([x])).y


def max_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: PaddingLike = 0,
    channels_first: bool = False,
    implementation: str | None = None,
) -> Array:
    """The largest value in each window, for each channel. NaN propagates.

    The gradient goes to the first of equal values, as in `lax.reduce_window`.

    Args:
        x: (N, *spatial, C), or (N, C, *spatial) channels first, with 1 to 3 spatial dimensions.
        window: an int, or one per spatial dimension. With the latter, x may be one sample without N.
        strides: an int, or one per spatial dimension; the window if left out.
        padding: as for `conv`. It counts as minus infinity.
        channels_first: the channels come before the spatial dimensions.
        implementation: None for the fastest, or "cuda" or "xla".
    """
    layout, x, geometry = _checked(x, window, strides, padding, channels_first)
    options = current_options(implementation)
    if geometry.taps <= MOST_MAX_POOL_TAPS:
        return layout.data_out(_run(MaxPool(geometry=geometry, options=options), x))
    reason = f"its window has over {MOST_MAX_POOL_TAPS} pixels"
    if options.implementation not in (None, "xla"):
        raise UnsupportedError(
            f"implementation={options.implementation!r} cannot run this max pool: {reason}"
        )
    sizes, steps, pairs = (
        (1, *geometry.kernel_size, 1),
        (1, *geometry.strides, 1),
        ((0, 0), *geometry.padding, (0, 0)),
    )
    with labels.left_to_xla("pool", reason):
        return layout.data_out(lax.reduce_window(x, -np.inf, lax.max, sizes, steps, pairs))


def avg_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: PaddingLike = 0,
    count_include_pad: bool = True,
    channels_first: bool = False,
    implementation: str | None = None,
) -> Array:
    """The mean of each window, for each channel. It is summed in float32 or wider.

    Args:
        x: (N, *spatial, C), or (N, C, *spatial) channels first, with 1 to 3 spatial dimensions.
        window: an int, or one per spatial dimension. With the latter, x may be one sample without N.
        strides: an int, or one per spatial dimension; the window if left out.
        padding: as for `conv`.
        count_include_pad: padding counts as zeros. If false, it is left out of the mean.
        channels_first: the channels come before the spatial dimensions.
        implementation: None for the fastest, or "cuda" or "xla".
    """
    layout, x, geometry = _checked(x, window, strides, padding, channels_first)
    pool = SumPool(
        geometry=geometry,
        scale=1 / geometry.taps if count_include_pad else 1.0,
        divides_by_count=not count_include_pad,
        options=current_options(implementation),
    )
    return layout.data_out(_run(pool, x))
