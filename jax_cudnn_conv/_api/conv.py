"""Convolution, its transpose and its two gradients."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from .._base.options import current_options
from .._fusion.chain import Chain, Operands
from .._fusion.strategies import run_chain
from .._passes.conv import ConvPass
from .._passes.geometry import Geometry
from .._primitive.primitive import run_pass
from . import arguments
from .arguments import ActivationLike, Ints, PaddingLike
from .conv_arguments import Layout, Window, check_size


def make_pass(op: str, geometry: Geometry, precision: Any, implementation: str | None = None) -> ConvPass:
    """Reads options and precision now: a backward rule is traced later, outside their `with` blocks."""
    options = current_options(implementation)
    return ConvPass(op=op, geometry=geometry, precision=arguments.precision(precision), options=options)


def linear_pass(op: str, a: Array, b: Array, geometry: Geometry, precision: lax.PrecisionLike) -> Array:
    """One pass on channels-last operands of one float type, with both modes of differentiation."""
    return run_pass(make_pass(op, geometry, precision), a, b)[0]


def data_and_kernel(name: str, data: Any, kernel: Any, channels_first: bool) -> tuple[Layout, Array, Array]:
    """Both operands, channels last."""
    data, kernel = arguments.array(name, data), arguments.array("kernel", kernel)
    layout = Layout.of(name, data, "kernel", kernel.ndim, channels_first)
    return layout, layout.data_in(data), layout.kernel_in(kernel)


def forward_geometry(layout: Layout, x: Array, window: Window) -> Geometry:
    layout.check_channels("x", x.shape[-1], window.input_channels, window.source)
    return window.forward("x", x.shape[1:-1])


def checked_residual(layout: Layout, residual: Any, shape: Sequence[int], dtype: Any) -> Array | None:
    residual = arguments.shaped("residual", residual, layout.data_shape_out(tuple(shape)), "the result's")
    return None if residual is None else layout.data_in(residual).astype(dtype)


def _promoted(names: str, a: Array, b: Array) -> tuple[Array, Array]:
    dtype = arguments.float_type(names, a, b)
    return a.astype(dtype), b.astype(dtype)


def _with_epilogue(
    pass_: ConvPass,
    layout: Layout,
    x: Array,
    kernel: Array,
    bias: Any,
    residual: Any,
    activation: Any,
    alpha: Any,
) -> Array:
    x, kernel = _promoted("x and kernel", x, kernel)
    shape = pass_.results(x, kernel)[0].shape
    bias = arguments.shaped("bias", bias, shape[-1:], "one value per output channel")
    if bias is not None:
        bias = bias.astype(x.dtype)
    residual = checked_residual(layout, residual, shape, x.dtype)
    fused, after = arguments.activation(activation, alpha)
    chain = Chain(pass_.options, conv=pass_, activation=fused)
    return after(layout.data_out(run_chain(chain, Operands([x], kernel, bias, residual=residual)).y))


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    alpha: float | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """`activation(z + bias + residual)`, where z is the convolution in one, two or three dimensions.

    `z[n, p, o]` is the sum of `x[n, p * strides + k * dilation - before, i] * kernel[k, i, o]` over the
    taps k and the channels i of o's group. The result is (N, *spatial_out, C_out), or channels first.

    Args:
        x: (N, *spatial, C_in), or (N, C_in, *spatial) channels first. Without N it is one sample.
        kernel: (*K, C_in / groups, C_out), or (C_out, C_in / groups, *K) channels first.
        bias: (C_out,).
        strides: an int, or one per spatial dimension.
        padding: an int, an int or a (before, after) pair per dimension, "SAME", "SAME_LOWER" or "VALID".
        dilation: the kernel's dilation: an int, or one per spatial dimension.
        groups: the number of channel groups. C_in makes the convolution depthwise.
        residual: an array of the result's shape, added before the activation.
        activation: "relu", "relu6", "leaky_relu", "elu", "silu" or "swish", "hard_swish", "gelu",
            "gelu_exact", "sigmoid", "tanh", or `jax.nn`'s function of that name. Any other function is
            applied unfused.
        alpha: leaky ReLU's slope or ELU's scale.
        channels_first: use PyTorch's layouts.
        precision: as in `lax`. float32 may use TF32 except at "highest".
        implementation: None for the fastest, or "cudnn", "cuda" or "xla".
    """
    layout, x, kernel = data_and_kernel("x", x, kernel, channels_first)
    geometry = forward_geometry(layout, x, Window.of(kernel.shape, strides, padding, dilation, groups))
    pass_ = make_pass("fprop", geometry, precision, implementation)
    return _with_epilogue(pass_, layout, x, kernel, bias, residual, activation, alpha)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: Ints = 0,
    output_shape: Ints | None = None,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    alpha: float | None = None,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """`activation(z + bias + residual)`, where z is the adjoint of `conv` with the same kernel and arguments.

    Each spatial size becomes `(size - 1) * stride - before - after + dilation * (k - 1) + 1`, or
    `size * stride` with "SAME", plus `output_padding`.

    Args:
        x: (N, *spatial, C_in), or (N, C_in, *spatial) channels first. Without N it is one sample.
        kernel: (*K, C_out / groups, C_in), which is Flax's with `transpose_kernel=True` and not Flax's
            default; or (C_in, C_out / groups, *K) channels first.
        bias: (C_out,).
        output_padding: lengthens the end of each spatial dimension, by less than max(stride, dilation).
        output_shape: instead of `output_padding`, a spatial size that `conv` maps to x's.
        strides: an int, or one per spatial dimension.
        padding: the convolution's, in any form that `conv` takes.
        dilation: the kernel's dilation: an int, or one per spatial dimension.
        groups: the number of channel groups.
        residual: an array of the result's shape, added before the activation.
        activation: a name or a function, as for `conv`.
        alpha: leaky ReLU's slope or ELU's scale.
        channels_first: use PyTorch's layouts.
        precision: as in `lax`. float32 may use TF32 except at "highest".
        implementation: None for the fastest, or "cudnn", "cuda" or "xla".
    """
    layout, x, kernel = data_and_kernel("x", x, kernel, channels_first)
    window = Window.of(kernel.shape, strides, padding, dilation, groups)
    layout.check_channels("x", x.shape[-1], kernel.shape[-1], "the transposed kernel")
    geometry = window.transposed(x.shape[1:-1], output_padding, output_shape)
    pass_ = make_pass("dgrad", geometry, precision, implementation)
    return _with_epilogue(pass_, layout, x, kernel, bias, residual, activation, alpha)


def _check_dy(layout: Layout, dy: Array, batch: int, geometry: Geometry, channels: int) -> None:
    expected = (batch, *geometry.output_size, channels)
    if dy.shape != expected:
        raise ValueError(
            f"dy must have shape {layout.data_shape_out(expected)}, that of the convolution's result, "
            f"got {layout.data_shape_out(dy.shape)}"
        )


def conv_backward_data(
    dy: ArrayLike,
    kernel: ArrayLike,
    input_shape: Sequence[int],
    *,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """The gradient of `sum(conv(x, kernel) * dy)` with respect to x.

    Args:
        dy: an array of the shape of the convolution's result.
        kernel: (*K, C_in / groups, C_out), or (C_out, C_in / groups, *K) channels first.
        input_shape: the whole shape of x, and so of the result.
        strides: an int, or one per spatial dimension.
        padding: the convolution's, in any form that `conv` takes.
        dilation: the kernel's dilation: an int, or one per spatial dimension.
        groups: the number of channel groups.
        channels_first: use PyTorch's layouts.
        precision: as in `lax`. float32 may use TF32 except at "highest".
        implementation: None for the fastest, or "cudnn", "cuda" or "xla".
    """
    layout, dy, kernel = data_and_kernel("dy", dy, kernel, channels_first)
    window = Window.of(kernel.shape, strides, padding, dilation, groups)
    shape = layout.data_shape_in(
        arguments.full_shape("input_shape", input_shape, layout.rank + 1 + layout.batched)
    )
    layout.check_channels("input_shape", shape[-1], window.input_channels, window.source)
    geometry = window.forward("input_shape", shape[1:-1])
    _check_dy(layout, dy, shape[0], geometry, kernel.shape[-1])
    check_size(geometry, dy.shape[1:-1], shape[-1])
    pass_ = make_pass("dgrad", geometry, precision, implementation)
    return layout.data_out(run_pass(pass_, *_promoted("dy and kernel", dy, kernel))[0])


def conv_backward_filter(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_shape: Sequence[int],
    *,
    strides: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    channels_first: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Array:
    """The gradient of `sum(conv(x, kernel) * dy)` with respect to the kernel.

    Args:
        x: (N, *spatial, C_in), or (N, C_in, *spatial) channels first. Without N it is one sample.
        dy: an array of the shape of the convolution's result.
        kernel_shape: the whole shape of the kernel, and so of the result.
        strides: an int, or one per spatial dimension.
        padding: the convolution's, in any form that `conv` takes.
        dilation: the kernel's dilation: an int, or one per spatial dimension.
        groups: the number of channel groups.
        channels_first: use PyTorch's layouts.
        precision: as in `lax`. float32 may use TF32 except at "highest".
        implementation: None for the fastest, or "cudnn", "cuda" or "xla".
    """
    x, dy = arguments.array("x", x), arguments.array("dy", dy)
    shape = arguments.full_shape("kernel_shape", kernel_shape)
    layout = Layout.of("x", x, "kernel_shape", len(shape), channels_first)
    if dy.ndim != x.ndim:
        raise ValueError(f"dy must have {x.ndim} dimensions, as x has, got shape {dy.shape}")
    x, dy, shape = layout.data_in(x), layout.data_in(dy), layout.kernel_shape_in(shape)
    geometry = forward_geometry(layout, x, Window.of(shape, strides, padding, dilation, groups))
    _check_dy(layout, dy, x.shape[0], geometry, shape[-1])
    pass_ = make_pass("wgrad", geometry, precision, implementation)
    return layout.kernel_out(run_pass(pass_, *_promoted("x and dy", x, dy))[0])
