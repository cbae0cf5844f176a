"""A replacement for `lax.conv_general_dilated`."""

from collections.abc import Sequence

from jax import Array, P, lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from .reroute import reroute

# lax itself checks and normalises the arguments, so its errors and its result's type carry over.
_convolve = reroute(lax.conv_general_dilated)


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | P | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, with the same arguments, results and errors, on the fastest route.

    Floating-point convolutions in one to three spatial dimensions run as a native pass, whatever their
    dimension numbers and dilations. The others are left to lax. Both modes of autodiff work.

    Args:
        lhs: the input, with a batch, features and the spatial dimensions.
        rhs: the kernel, with output features, input features and the spatial dimensions.
        window_strides: one for each spatial dimension.
        padding: "SAME", "SAME_LOWER", "VALID", or a (before, after) pair for each spatial dimension.
        lhs_dilation: the spacing of the input's values, which makes a transposed convolution.
        rhs_dilation: the spacing of the kernel's values.
        dimension_numbers: the order of the axes of `lhs`, `rhs` and the result; channels first if left out.
        feature_group_count: the number of groups of input features.
        batch_group_count: the number of groups of the batch.
        precision: float32 may use TF32 except at "highest".
        preferred_element_type: the type of the sums and of the result.
        out_sharding: the result's, under explicit sharding.
    """
    return _convolve(
        lhs,
        rhs,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
        batch_group_count,
        precision,
        preferred_element_type,
        out_sharding,
    )
