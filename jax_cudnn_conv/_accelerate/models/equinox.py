"""Equinox: every method is a pure function."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from . import calls, subclasses


def accelerate(model: eqx.Module) -> eqx.Module:
    return subclasses.view(model, _subclass)


@functools.cache
def _subclass(cls: type) -> type:
    names = subclasses.own_methods(cls, eqx.Module)
    return subclasses.subclass(cls, subclasses.wrapped_methods(cls, names, _run_method))


def _run_method(method: Callable[..., Any], model: eqx.Module, /, *args: Any, **kwargs: Any) -> Any:
    def on_copied_states() -> Any:
        new_args, new_kwargs = _with_copied_states((args, kwargs))
        return method(model, *new_args, **new_kwargs)

    return calls.run(lambda: method(model, *args, **kwargs), lambda: calls.fused(on_copied_states))


def _with_copied_states(arguments: Any) -> Any:
    """A `State` can be updated only once, and a call that cannot be fused runs again."""

    def is_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.State)

    copied = jax.tree.map(
        lambda node: copy.copy(node) if is_state(node) else node, arguments, is_leaf=is_state
    )
    return calls.ordered_like(arguments, copied)
