"""The NNX layers. Flax's own constructors create the variables."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.nnx.nn.linear import default_kernel_init
from jax import lax

from . import convolution, group_norms, normalization, settings
from .epilogue import unfused_epilogue
from .normalization import NormCall, Statistics

_CONV_KEYWORDS = frozenset(inspect.signature(nnx.Conv.__init__).parameters)
_NORM_KEYWORDS = frozenset(inspect.signature(nnx.BatchNorm.__init__).parameters)


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, with the same arguments, variables and results.

    `activation` and `alpha` are as in `linen.Conv`.
    """

    def __init__(
        self, *args: Any, activation: str | Callable | None = None, alpha: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.alpha = alpha

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        operands = (inputs, _kernel(self, inputs), _value(self.bias))
        x, kernel, bias = self.promote_dtype(operands, dtype=self.dtype)
        keywords = {"activation": self.activation, "alpha": self.alpha, **_lax_keywords(self, out_sharding)}
        return convolution.convolve(self, x, kernel, bias, _hook(self), **keywords)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with the same arguments, variables and results.

    `activation`, `alpha`, `output_padding` and `feature_group_count` are as in `linen.ConvTranspose`.
    """

    def __init__(
        self,
        *args: Any,
        activation: str | Callable | None = None,
        alpha: float | None = None,
        output_padding: int | Sequence[int] = 0,
        feature_group_count: int = 1,
        kernel_init: Callable = default_kernel_init,
        **kwargs: Any,
    ) -> None:
        def grouped_init(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            grouped = settings.kernel_shape(shape[:-2], shape[-2], shape[-1], feature_group_count)
            return kernel_init(key, grouped, dtype)

        super().__init__(*args, kernel_init=grouped_init, **kwargs)
        *size, rows, columns = self.kernel_shape
        self.kernel_shape = (*size, rows // feature_group_count, columns)
        self.activation = activation
        self.alpha = alpha
        self.output_padding = output_padding
        self.feature_group_count = feature_group_count

    def __call__(self, inputs: jax.Array) -> jax.Array:
        operands = (inputs, _kernel(self, inputs), _value(self.bias))
        return convolution.convolve_transposed(self, *self.promote_dtype(operands, dtype=self.dtype))


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with the same arguments, variables and results.

    `activation`, `alpha`, `inplace`, `unbiased_running_var` and the call's `residual` are as in
    `linen.BatchNorm`.
    """

    def __init__(
        self,
        *args: Any,
        activation: str | Callable | None = None,
        alpha: float | None = None,
        inplace: bool = False,
        unbiased_running_var: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.alpha = alpha
        self.inplace = inplace
        self.unbiased_running_var = unbiased_running_var

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        x, call = _norm_call(self, x, use_running_average, mask, residual)
        return _record(self, call, *normalization.normalize(self, x, call))


class ConvBatchNorm(BatchNorm, nnx.Conv):
    """A `Conv` without a bias and then a `BatchNorm`, run as one operation.

    Arguments and variables combine as in `linen.ConvBatchNorm`. `bias_metadata` is the norm's.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        conv_only = {name: kwargs.pop(name) for name in (_CONV_KEYWORDS - _NORM_KEYWORDS) & kwargs.keys()}
        shared = {name: kwargs[name] for name in _CONV_KEYWORDS & kwargs.keys()}
        conv_keywords: dict[str, Any] = {**conv_only, **shared, "use_bias": False}
        nnx.Conv.__init__(self, *args, **conv_keywords)
        super().__init__(self.out_features, **kwargs)

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        stored_kernel, hook, keywords = _kernel(self, x), _hook(self), _lax_keywords(self, None)
        x, kernel, _ = self.promote_dtype((x, stored_kernel, None), dtype=self.dtype)
        if convolution.is_plain(self, x, kernel, hook, **keywords) and normalization.is_per_channel(self, x):
            promoted, call = _norm_call(self, x, use_running_average, mask, residual)
            # Flax's own promotion only casts, which the operation does to the kernel itself.
            if self.promote_dtype is promote_dtype and promoted.dtype == x.dtype:
                return _record(
                    self, call, *normalization.convolve_and_normalize(self, x, stored_kernel, call)
                )
        y = convolution.convolve(self, x, kernel, None, hook, **keywords)
        y, call = _norm_call(self, y, use_running_average, mask, residual)
        return _record(self, call, *normalization.normalize(self, y, call))


class _NormOfGroups(nnx.Module):
    """What `GroupNorm` and `InstanceNorm` add to Flax's."""

    def __init__(
        self, *args: Any, activation: str | Callable | None = None, alpha: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.alpha = alpha

    def __call__(
        self: Any, x: jax.Array, *, mask: jax.Array | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        groups = group_norms.groups_of(self, jnp.asarray(x), mask)
        if groups is None:
            y = super().__call__(x, mask=mask)  # type: ignore[misc]
            return unfused_epilogue(y, residual, self.activation, self.alpha)
        x, scale, bias = self.promote_dtype((x, _value(self.scale), _value(self.bias)), dtype=self.dtype)
        return group_norms.normalize(self, x, groups, scale, bias, residual)


class GroupNorm(_NormOfGroups, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with the same arguments, variables and results.

    `activation`, `alpha` and the call's `residual` are as in `linen.BatchNorm`.
    """


class InstanceNorm(_NormOfGroups, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with the same arguments, variables and results.

    `activation`, `alpha` and the call's `residual` are as in `linen.BatchNorm`.
    """


def _value(variable: nnx.Variable | None) -> jax.Array | None:
    return None if variable is None else variable[...]


def _kernel(layer: Any, inputs: jax.Array) -> jax.Array:
    size = settings.kernel_size(layer)
    settings.check_inputs(inputs.shape, size)
    return convolution.masked_kernel(layer.kernel[...], layer.mask)


def _hook(layer: nnx.Conv) -> Callable | None:
    return None if layer.conv_general_dilated is lax.conv_general_dilated else layer.conv_general_dilated


def _lax_keywords(layer: nnx.Conv, out_sharding: Any) -> dict[str, Any]:
    """A user's function need not take `preferred_element_type` unless it is set."""
    if layer.preferred_element_type is None:
        return {"out_sharding": out_sharding}
    return {"out_sharding": out_sharding, "preferred_element_type": layer.preferred_element_type}


def _norm_call(
    layer: BatchNorm,
    x: jax.Array,
    use_running_average: bool | None,
    mask: jax.Array | None,
    residual: jax.Array | None,
) -> tuple[jax.Array, NormCall]:
    frozen = layer.use_running_average if use_running_average is None else use_running_average
    if frozen is None:
        raise ValueError("use_running_average must be given to the constructor, to the call or to nnx.view")
    operands = (x, layer.mean[...], layer.var[...], _value(layer.scale), _value(layer.bias))
    x, mean, var, scale, bias = layer.promote_dtype(operands, dtype=layer.dtype)
    given_mean, given_var = (mean, var) if frozen else (None, None)
    return x, NormCall(scale, bias, given_mean, given_var, mask, residual, layer.axis_name)


def _record(layer: BatchNorm, call: NormCall, y: jax.Array, statistics: Statistics) -> jax.Array:
    """Returns `y`, after a training call has updated the running averages."""
    if call.mean is None:
        dtype = jnp.promote_types(y.dtype, jnp.float32)
        averages = normalization.running_averages(layer, layer.mean[...], layer.var[...], statistics, dtype)
        layer.mean[...], layer.var[...] = lax.stop_gradient(averages)
    return y
