"""One call of an accelerated model: fused when it is being compiled, and rerouted otherwise.

Fusing traces the model. Under `jit` it is being traced anyway, and since its arguments are closed over,
whatever was concrete stays so. An eager call is never traced, so it can branch on values and compiles nothing
the second time.
"""

import contextvars
import enum
import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from ..._base import jax_internals
from ..fuse import fuse
from ..lax.reroute import reroute

Result = TypeVar("Result")

# Any other object could hold a tracer, which nothing would take out of the fused function.
_PLAIN_LEAVES = (jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str, bytes, type, enum.Enum)
_TRACED = object()
# The trace in which `fused` is reading a model.
_reading: contextvars.ContextVar[Any] = contextvars.ContextVar("reading", default=None)


class Unfusable(Exception):
    """The call does something that a pure function cannot. It has changed no state, so it can run again."""


def run(plain: Callable[[], Result], fusing: Callable[[], Result]) -> Result:
    """Runs a call in one of its two forms. `fusing` does what `plain` does, by way of `fused`."""
    reading = _reading.get()
    if reading is not None and reading == core.get_opaque_trace_state():
        return plain()  # It is part of a larger model, and is fused with that.
    if jax_internals.is_staging():
        try:
            return fusing()
        except Unfusable:
            pass
    return reroute(plain)()


def run_pure(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """`run` for a function that keeps no state."""
    call = functools.partial(function, *args, **kwargs)
    return run(call, lambda: fused(call))


def fused(compute: Callable[[], Result]) -> Result:
    """`compute()` under `fuse`. Whatever is not traced in the result comes back as it is."""
    outline = None

    def traced_leaves() -> list[jax.Array]:
        nonlocal outline
        token = _reading.set(core.get_opaque_trace_state())
        try:
            result = compute()
        finally:
            _reading.reset(token)
        require_plain(result)
        outline = map_leaves(lambda leaf: _TRACED if is_traced(leaf) else leaf, result)
        return [leaf for leaf in jax.tree.leaves(result) if is_traced(leaf)]

    arrays = iter(fuse(traced_leaves)())
    return map_leaves(lambda leaf: next(arrays) if leaf is _TRACED else leaf, outline)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def require_plain(result: Any, is_leaf: Callable[[Any], bool] | None = None) -> None:
    if not all(isinstance(leaf, _PLAIN_LEAVES) for leaf in jax.tree.leaves(result, is_leaf=is_leaf)):
        raise Unfusable


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return ordered_like(tree, jax.tree.map(function, tree))


def ordered_like(original: Any, rebuilt: Any) -> Any:
    """`rebuilt` with its dictionaries in the order of `original`'s. Flattening a pytree sorts them."""
    if type(original) is dict:
        return {key: ordered_like(value, rebuilt[key]) for key, value in original.items()}
    if type(original) in (list, tuple):
        return type(original)(map(ordered_like, original, rebuilt))
    return rebuilt
