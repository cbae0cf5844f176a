"""Flax's convolution arguments, checked and in one form. Linen and NNX layers name them alike."""

from typing import Any

import numpy as np
from jax import lax

from .._api import arguments
from .._passes.geometry import Padding, Shape


def kernel_size(layer: Any) -> Shape:
    """As in Flax, an int is a one-dimensional kernel."""
    return arguments.integers("kernel_size", layer.kernel_size, np.size(layer.kernel_size), 1)


def steps(layer: Any, name: str) -> Shape:
    """Strides or a dilation, for which Flax reads `None` as 1."""
    value = getattr(layer, name)
    return arguments.integers(name, 1 if value is None else value, len(kernel_size(layer)), 1)


def spans(layer: Any) -> Shape:
    """The size of the dilated kernel."""
    return tuple(
        (size - 1) * step + 1 for size, step in zip(kernel_size(layer), steps(layer, "kernel_dilation"))
    )


def padding(layer: Any, *own_names: str) -> str | Padding:
    """One of lax's names or of `own_names`, in capitals, or a `(before, after)` pair for each dimension."""
    if not isinstance(layer.padding, str):
        return arguments.padding(layer.padding, len(kernel_size(layer)))
    names = ("SAME", "SAME_LOWER", "VALID", *own_names)
    if layer.padding.upper() not in names:
        raise ValueError(f"padding must be one of {', '.join(names)}, or integers, got {layer.padding!r}")
    return layer.padding.upper()


def transposed_padding(layer: Any, sizes: Shape) -> str | Padding:
    """`"CIRCULAR"`, or the zeros that Flax's `ConvTranspose` puts around its dilated input."""
    value, parsed = layer.padding, padding(layer, "CIRCULAR")
    extents, strides = spans(layer), steps(layer, "strides")
    if not isinstance(parsed, str) or parsed == "CIRCULAR":
        return parsed
    if value == "VALID":
        return tuple((span - 1, max(span, stride) - 1) for span, stride in zip(extents, strides))
    if value == "SAME":
        totals = [span + stride - 2 for span, stride in zip(extents, strides)]
        befores = [min(span - 1, (total + 1) // 2) for span, total in zip(extents, totals)]
        return tuple((before, total - before) for before, total in zip(befores, totals))
    # Flax reads any other spelling as a plain convolution's padding, which exists only without strides.
    if any(stride > 1 for stride in strides):
        raise ValueError(
            f"a strided ConvTranspose takes padding 'SAME' or 'VALID' in capitals, 'CIRCULAR', or integers, "
            f"got {value!r}"
        )
    return tuple((int(a), int(b)) for a, b in lax.padtype_to_pads(sizes, extents, strides, parsed))


def kernel_shape(
    size: Shape, in_features: int, out_features: int, groups: int, transpose_kernel: bool = False
) -> Shape:
    if groups < 1 or in_features % groups or out_features % groups:
        raise ValueError(
            f"feature_group_count must divide both numbers of features, {in_features} and {out_features}, "
            f"got {groups}"
        )
    if transpose_kernel:
        return (*size, out_features // groups, in_features)
    return (*size, in_features // groups, out_features)


def check_inputs(shape: Shape, size: Shape) -> None:
    if len(shape) <= len(size):
        raise ValueError(
            f"inputs must have {len(size)} spatial dimensions and then the features for kernel_size {size}, "
            f"got shape {shape}"
        )
