"""The Linen layers. Linen names variables after the class, so the classes keep Flax's names."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype

from . import convolution, group_norms, normalization, settings
from .epilogue import unfused_epilogue
from .normalization import NormCall, Statistics


class Conv(nn.Conv):
    """`flax.linen.Conv`, with the same arguments, variables and results.

    Attributes:
      activation: applied after the bias, fused with it: a name or function that `conv` takes.
      alpha: leaky ReLU's slope or ELU's scale.
    """

    activation: str | Callable | None = None
    alpha: float | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        x, kernel, bias = _promote(self, inputs, _kernel(self, inputs), _bias(self))
        hook = _hook(self)
        return convolution.convolve(self, x, kernel, bias, hook, activation=self.activation, alpha=self.alpha)


class ConvTranspose(nn.ConvTranspose):
    """`flax.linen.ConvTranspose`, with the same arguments, variables and results.

    Attributes:
      activation: applied after the bias, fused with it: a name or function that `conv_transpose` takes.
      alpha: leaky ReLU's slope or ELU's scale.
      output_padding: how much to lengthen the end of each spatial dimension of the output.
      feature_group_count: the number of groups. The kernel is `(*K, C_in / groups, C_out)`, or
        `(*K, C_out / groups, C_in)` with `transpose_kernel=True`.
    """

    activation: str | Callable | None = None
    alpha: float | None = None
    output_padding: int | Sequence[int] = 0
    feature_group_count: int = 1

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        kernel = _kernel(self, inputs, self.transpose_kernel)
        x, kernel, bias = _promote(self, inputs, kernel, _bias(self))
        return convolution.convolve_transposed(self, x, kernel, bias)


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with the same arguments, variables and results.

    The call also takes `residual`, and returns `activation(norm(x) + residual)`.

    Attributes:
      activation: a name or function that `batch_norm` takes.
      alpha: leaky ReLU's slope or ELU's scale.
      inplace: keep the output for the backward pass, and not the input. See `batch_norm`.
      unbiased_running_var: average the unbiased variance, as PyTorch does.
    """

    activation: str | Callable | None = None
    alpha: float | None = None
    inplace: bool = False
    unbiased_running_var: bool = False

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        return _normalize(self, jnp.asarray(x), use_running_average, mask, residual)


class ConvBatchNorm(BatchNorm, Conv):
    """A `Conv` without a bias and then a `BatchNorm`, run as one operation.

    It takes `Conv`'s arguments in their order and `BatchNorm`'s as keywords; `use_bias` and `bias_init` are
    the norm's. The attribute `mask` is the kernel's, and the call's `mask` is the norm's. The variables are
    those of the two layers side by side: `kernel`, `scale`, `bias`; `mean`, `var`.
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        stored_kernel, hook = _kernel(self, x), _hook(self)
        x, kernel, _ = _promote(self, x, stored_kernel, None)
        if not (convolution.is_plain(self, x, kernel, hook) and normalization.is_per_channel(self, x)):
            y = convolution.convolve(self, x, kernel, None, hook)
            return _normalize(self, y, use_running_average, mask, residual)
        if self.promote_dtype is promote_dtype:
            kernel = stored_kernel  # Flax's own promotion only casts, which the operation does itself.
        call, update = _norm_call(self, (self.features,), use_running_average, mask, residual)
        y, statistics = normalization.convolve_and_normalize(self, x, kernel, call)
        update(statistics, x.dtype)
        return y


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`, with the same arguments, variables and results.

    `activation`, `alpha` and the call's `residual` are as in `BatchNorm`.
    """

    activation: str | Callable | None = None
    alpha: float | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        return _normalize_groups(self, super().__call__, jnp.asarray(x), mask, residual)


class InstanceNorm(nn.InstanceNorm):
    """`flax.linen.InstanceNorm`, with the same arguments, variables and results.

    `activation`, `alpha` and the call's `residual` are as in `BatchNorm`.
    """

    activation: str | Callable | None = None
    alpha: float | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        return _normalize_groups(self, super().__call__, jnp.asarray(x), mask, residual)


def _normalize_groups(
    layer: Any, as_flax: Callable, x: jax.Array, mask: jax.Array | None, residual: jax.Array | None
) -> jax.Array:
    groups = group_norms.groups_of(layer, x, mask)
    # Linen refuses a count of groups together with their size, even where they agree.
    if groups is None or None not in (getattr(layer, name, None) for name in ("num_groups", "group_size")):
        return unfused_epilogue(as_flax(x, mask=mask), residual, layer.activation, layer.alpha)
    return group_norms.normalize(layer, x, groups, *_scale_and_bias(layer, x.shape[-1:]), residual)


def _scale_and_bias(layer: Any, shape: tuple[int, ...]) -> tuple[jax.Array | None, jax.Array | None]:
    scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype) if layer.use_scale else None
    bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype) if layer.use_bias else None
    return scale, bias


def _kernel(layer: Any, inputs: jax.Array, transpose_kernel: bool = False) -> jax.Array:
    size = settings.kernel_size(layer)
    settings.check_inputs(inputs.shape, size)
    groups = layer.feature_group_count
    shape = settings.kernel_shape(size, inputs.shape[-1], layer.features, groups, transpose_kernel)
    return convolution.masked_kernel(
        layer.param("kernel", layer.kernel_init, shape, layer.param_dtype), layer.mask
    )


def _bias(layer: Any) -> jax.Array | None:
    return (
        layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype) if layer.use_bias else None
    )


def _promote(layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> list[Any]:
    return layer.promote_dtype(x, kernel, bias, dtype=layer.dtype)


def _hook(layer: Conv) -> Callable | None:
    return (
        layer.conv_general_dilated
        if layer.conv_general_dilated_cls is None
        else layer.conv_general_dilated_cls()
    )


def _normalize(
    layer: BatchNorm,
    x: jax.Array,
    use_running_average: bool | None,
    mask: jax.Array | None,
    residual: jax.Array | None,
) -> jax.Array:
    shape = tuple(x.shape[axis] for axis in normalization.feature_axes(layer.axis, x.ndim))
    call, update = _norm_call(layer, shape, use_running_average, mask, residual)
    y, statistics = normalization.normalize(layer, x, call)
    update(statistics, x.dtype)
    return y


def _norm_call(
    layer: BatchNorm,
    shape: tuple[int, ...],
    use_running_average: bool | None,
    mask: jax.Array | None,
    residual: jax.Array | None,
) -> tuple[NormCall, Callable[[Statistics, Any], None]]:
    """Declares the variables. Returns the operands, and a function to record a batch's statistics."""
    frozen = nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    wide = layer.force_float32_reductions
    stored_type = jnp.float32 if wide else layer.param_dtype
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, stored_type)
    var = layer.variable("batch_stats", "var", jnp.ones, shape, stored_type)
    scale, bias = _scale_and_bias(layer, shape)
    given_mean, given_var = [
        jnp.asarray(v.value, None if wide else stored_type) if frozen else None for v in (mean, var)
    ]
    axis_name = None if layer.is_initializing() else layer.axis_name

    def update(statistics: Statistics, input_type: Any) -> None:
        if frozen or layer.is_initializing():
            return
        dtype = input_type if layer.dtype is None else layer.dtype
        if wide or not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.promote_types(dtype, jnp.float32)
        mean.value, var.value = normalization.running_averages(
            layer, mean.value, var.value, statistics, dtype
        )

    return NormCall(scale, bias, given_mean, given_var, mask, residual, axis_name), update
