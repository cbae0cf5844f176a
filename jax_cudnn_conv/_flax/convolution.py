"""What Flax's `Conv` and `ConvTranspose` compute, as calls to this package's operations."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._accelerate.lax.general import conv_general_dilated
from .._api import arguments
from .._api.conv import conv, conv_transpose
from .._passes.base import FLOAT_TYPES
from .._passes.geometry import Padding, Shape
from . import settings
from .epilogue import unfused_epilogue

_CONV_PADDINGS = ("CIRCULAR", "REFLECT", "CAUSAL")


def masked_kernel(kernel: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return kernel
    if mask.shape != kernel.shape:
        raise ValueError(f"mask must have the kernel's shape {kernel.shape}, got {mask.shape}")
    return kernel * mask


def merge_batch(x: jax.Array, rank: int) -> jax.Array:
    """`x` with exactly one dimension before its `rank` spatial ones."""
    return x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :])


def split_batch(y: jax.Array, inputs: jax.Array) -> jax.Array:
    """`y` with the batch dimensions that `merge_batch` took from `inputs`."""
    return y.reshape(*inputs.shape[: 1 - y.ndim], *y.shape[1:])


def conv_arguments(layer: Any, inputs: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
    """The input and the keywords for `conv` that a `Conv` layer's settings stand for."""
    spans = settings.spans(layer)
    x = merge_batch(inputs, len(spans))
    padding = settings.padding(layer, *_CONV_PADDINGS)
    if isinstance(padding, str) and _dilates_input(layer):
        raise ValueError(f"input_dilation needs padding given as integers, got {layer.padding!r}")
    if padding in ("CIRCULAR", "REFLECT"):
        sides = [(0, 0), *(((span - 1) // 2, span // 2) for span in spans), (0, 0)]
        x, padding = jnp.pad(x, sides, mode="wrap" if padding == "CIRCULAR" else "reflect"), "VALID"
    elif padding == "CAUSAL":
        if len(spans) != 1:
            raise ValueError(f"padding 'CAUSAL' needs a one-dimensional kernel_size, got {layer.kernel_size}")
        padding = ((spans[0] - 1, 0),)
    return x, {
        "strides": settings.steps(layer, "strides"),
        "padding": padding,
        "dilation": settings.steps(layer, "kernel_dilation"),
        "groups": layer.feature_group_count,
        "precision": layer.precision,
    }


def is_plain(layer: Any, x: jax.Array, kernel: jax.Array, hook: Callable | None, **extras: Any) -> bool:
    """Whether `conv` can run this call of a `Conv` layer. If not, it takes lax's general form."""
    spans = settings.spans(layer)
    padding = settings.padding(layer, *_CONV_PADDINGS)
    if isinstance(padding, str):  # Every name but "VALID" adds as much as the kernel takes.
        padding = tuple((0, 0 if padding == "VALID" else span - 1) for span in spans)
    has_output = _has_output(x.shape[-len(spans) - 1 : -1], (1,) * len(spans), padding, spans)
    return hook is None and has_output and not _dilates_input(layer) and _is_fusable(x, kernel, **extras)


def convolve(
    layer: Any,
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    hook: Callable | None,
    *,
    activation: Any = None,
    alpha: float | None = None,
    **extras: Any,
) -> jax.Array:
    """A `Conv` layer on promoted operands. `hook` and `extras` are the user's function and lax's keywords."""
    x, keywords = conv_arguments(layer, inputs)
    if is_plain(layer, x, kernel, hook, **extras):
        y = conv(x, kernel, bias, activation=activation, alpha=alpha, **keywords)
    else:
        input_dilation = settings.steps(layer, "input_dilation")
        y = _general(hook or conv_general_dilated, x, kernel, input_dilation, **keywords, **extras)
        y = unfused_epilogue(y, bias, activation, alpha)
    return split_batch(y, inputs)


def convolve_transposed(
    layer: Any, inputs: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """A `ConvTranspose` layer on promoted operands."""
    rank, groups = kernel.ndim - 2, layer.feature_group_count
    strides = settings.steps(layer, "strides")
    dilation, spans = settings.steps(layer, "kernel_dilation"), settings.spans(layer)
    x, padding = _pad_transposed(layer, merge_batch(inputs, rank), spans, strides)
    keywords = {"dilation": dilation, "groups": groups, "precision": layer.precision}
    extras = {"preferred_element_type": layer.preferred_element_type}

    if not (_is_fusable(x, kernel, **extras) and _has_output(x.shape[1:-1], strides, padding, spans)):
        kernel = _other_convention(kernel, groups) if layer.transpose_kernel else kernel
        keywords |= {"strides": (1,) * rank, "padding": padding}
        y = _general(conv_general_dilated, x, kernel, strides, **keywords, **extras)
        return split_batch(unfused_epilogue(y, bias, layer.activation, layer.alpha), inputs)

    # Flax pads the dilated input, where `conv_transpose` crops the full output.
    crops = [(span - 1 - before, span - 1 - after) for span, (before, after) in zip(spans, padding)]
    tails = [min(max(-after, 0), stride - 1) for (_, after), stride in zip(crops, strides)]
    y = conv_transpose(
        x,
        kernel if layer.transpose_kernel else _other_convention(kernel, groups),
        bias,
        strides=strides,
        padding=[(before, after + tail) for (before, after), tail in zip(crops, tails)],
        output_padding=tails,
        activation=layer.activation,
        alpha=layer.alpha,
        **keywords,
    )
    return split_batch(y, inputs)


def _pad_transposed(layer: Any, x: jax.Array, spans: Shape, strides: Shape) -> tuple[jax.Array, Padding]:
    """The input, and the zeros to put around it once it is dilated by the strides."""
    padding = settings.transposed_padding(layer, x.shape[1:-1])
    tails = arguments.integers("output_padding", layer.output_padding, len(spans), 0)
    if not isinstance(padding, str):
        return x, tuple((before, after + tail) for (before, after), tail in zip(padding, tails))
    if any(tails):
        raise ValueError(f"output_padding must be 0 with padding 'CIRCULAR', got {layer.output_padding!r}")
    # Flax wraps the output around. Wrapping the input is the same sum, and leaves the epilogue fusable.
    wraps, pairs = [], []
    for span, stride in zip(spans, strides):
        overhang = max(span - stride, 0)
        start = (overhang + 1) // 2 if layer.transpose_kernel else overhang // 2
        left, right = (span - 1 - start) // stride, -(-start // stride)
        wraps.append((left, right))
        pairs.append((span - 1 - start - left * stride, start + stride - 1 - right * stride))
    return jnp.pad(x, [(0, 0), *wraps, (0, 0)], mode="wrap"), tuple(pairs)


def _other_convention(kernel: jax.Array, groups: int) -> jax.Array:
    """The kernel that gives the same result with the opposite `transpose_kernel`."""
    *size, rows, columns = kernel.shape
    grouped = jnp.flip(kernel, tuple(range(len(size)))).reshape(*size, rows, groups, columns // groups)
    return grouped.swapaxes(-1, -3).reshape(*size, columns // groups, groups * rows)


def _general(
    function: Callable,
    x: jax.Array,
    kernel: jax.Array,
    input_dilation: Shape,
    *,
    strides: Shape,
    padding: str | Padding,
    dilation: Shape,
    groups: int,
    **keywords: Any,
) -> jax.Array:
    """Calls a function of `lax.conv_general_dilated`'s signature as Flax does."""
    last = x.ndim - 1
    channels_last = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *range(last - 1)), channels_last)
    return function(
        x,
        kernel,
        strides,
        padding,
        lhs_dilation=input_dilation,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
        **keywords,
    )


def _is_fusable(
    x: jax.Array, kernel: jax.Array, preferred_element_type: Any = None, out_sharding: Any = None
) -> bool:
    same_type = preferred_element_type is None or jnp.dtype(preferred_element_type) == x.dtype
    floating = x.dtype in FLOAT_TYPES and kernel.dtype in FLOAT_TYPES
    return 3 <= kernel.ndim <= 5 and floating and same_type and out_sharding is None


def _has_output(sizes: Shape, input_dilation: Shape, padding: Padding, spans: Shape) -> bool:
    """Where the kernel fits nowhere, Flax returns an empty array, and the operations would raise."""
    dimensions = zip(sizes, input_dilation, padding, spans)
    return all(
        size > 0 and (size - 1) * step + 1 + sum(pair) >= span for size, step, pair, span in dimensions
    )


def _dilates_input(layer: Any) -> bool:
    return any(step > 1 for step in settings.steps(layer, "input_dilation"))
