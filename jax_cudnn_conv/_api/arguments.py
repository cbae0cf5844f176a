"""Checks of the public functions' arguments. Each gives a clean value, or an error that names the cause."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base import jax_internals
from .._passes.activations import DEFAULT_ALPHA, IDENTITY, NAMES, Activation
from .._passes.base import FLOAT_TYPES
from .._passes.geometry import Padding, Shape

ActivationLike = str | Callable[[Array], Array] | None
Ints = int | Sequence[int]
PaddingLike = str | int | Sequence[int | Sequence[int]]

# Values of jax.default_matmul_precision that name an algorithm, and that promise about float32's accuracy.
_EXACT_ALGORITHMS = ("F32_F32_F32", "F64_F64_F64", "_X3", "_X6", "_X9")
_SYNONYMS = {"swish": "silu", "hard_silu": "hard_swish"}


def array(name: str, value: Any) -> Array:
    try:
        result = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}") from error
    if jnp.iscomplexobj(result):
        raise TypeError(f"{name} must be real, got {result.dtype}")
    # JAX 0.12.1 fails on a custom_vjp under jit whose argument vmap took straight from NumPy.
    return jnp.copy(result) if jax_internals.maps_a_numpy_array(result) else result


def float_type(names: str, *arrays: Array) -> np.dtype:
    dtype = jnp.result_type(*arrays)
    if dtype not in FLOAT_TYPES:
        got = " and ".join(str(a.dtype) for a in arrays)
        raise TypeError(f"{names} must be float16, bfloat16, float32 or float64, got {got}")
    return dtype


def shaped(name: str, value: Any, shape: Shape, meaning: str) -> Array | None:
    """An optional array of a known shape."""
    if value is None:
        return None
    result = array(name, value)
    if result.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}, got {result.shape}")
    return result


def number(name: str, value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number that is known while tracing, got {value!r}") from None
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return result


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers that are known while tracing, got {value!r}") from None
    if least is not None and result < least:
        raise ValueError(f"{name} must be at least {least}, got {result}")
    return result


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def _per_dimension(name: str, value: Any, rank: int) -> list[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} must have {rank} entries, one per spatial dimension, got {value!r}")
    return list(value)


def integers(name: str, value: Any, rank: int, least: int) -> Shape:
    return tuple(integer(name, entry, least) for entry in _per_dimension(name, value, rank))


def full_shape(name: str, value: Any, ndim: int | None = None) -> Shape:
    if not _is_sequence(value):
        raise TypeError(f"{name} must be a tuple of integers, got {value!r}")
    if ndim not in (None, len(value)):
        raise ValueError(f"{name} must be a whole shape, of {ndim} dimensions, got {value!r}")
    return tuple(integer(name, entry, 0) for entry in value)


def padding(value: Any, rank: int) -> str | Padding:
    """An upper-case name, or a pair per dimension."""
    if isinstance(value, str):
        if value.upper() not in ("SAME", "SAME_LOWER", "VALID"):
            raise ValueError(f"padding must be 'SAME', 'SAME_LOWER', 'VALID' or integers, got {value!r}")
        return value.upper()
    pairs = [
        entry if _is_sequence(entry) else (entry, entry) for entry in _per_dimension("padding", value, rank)
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding takes an int or a (before, after) pair per dimension, got {value!r}")
    return tuple((integer("padding", before), integer("padding", after)) for before, after in pairs)


def precision(value: Any) -> lax.Precision:
    """The higher of the operands' precisions, or jax.default_matmul_precision."""
    if value is None:
        value = jax.default_matmul_precision.value or "default"
        if "_" in value or value.isupper():
            return lax.Precision.HIGHEST if value.endswith(_EXACT_ALGORITHMS) else lax.Precision.DEFAULT
    levels = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    try:
        parsed = [lax.Precision(level.lower() if isinstance(level, str) else level) for level in levels]
    except (ValueError, TypeError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest', a lax.Precision or a pair, got {value!r}"
        ) from None
    return max(parsed, key=lambda level: level.value)


def _activation_name(value: Any) -> str | None:
    """None for a function that cannot be fused."""
    if value is None:
        return "identity"
    if isinstance(value, str):
        name = _SYNONYMS.get(value.lower(), value.lower())
        if name not in NAMES:
            raise ValueError(
                f"activation must be one of {', '.join(NAMES)}, a function or None, got {value!r}"
            )
        return name
    if not callable(value):
        raise TypeError(f"activation must be a name, a function or None, got {value!r}")
    called = value.func if isinstance(value, functools.partial) else value
    # The likes of jnp.float32 are classes too, but calling one gives an array.
    if isinstance(called, type) and not isinstance(called, type(jnp.float32)):
        raise TypeError(
            f"activation must be a name, a function or None, got the class {called.__name__}: "
            "pass an instance of it"
        )
    return next((name for name in NAMES if value is getattr(jax.nn, name, None)), None)


def activation(value: ActivationLike, alpha: Any) -> tuple[Activation, Callable[[Array], Array]]:
    """The part to fuse, and the part to apply afterwards. At least one is the identity."""
    name = _activation_name(value)
    if alpha is not None and name not in DEFAULT_ALPHA:
        raise ValueError(f"alpha={alpha!r} needs activation 'leaky_relu' or 'elu', got {value!r}")
    if name is None:
        assert callable(value)
        return IDENTITY, value
    return Activation(
        name, DEFAULT_ALPHA.get(name, 0.0) if alpha is None else number("alpha", alpha)
    ), IDENTITY
