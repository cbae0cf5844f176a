"""Flax NNX: a method runs on a copy of the module, and the variables that it changed are written back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, nnx

from . import calls, subclasses


def accelerate(model: nnx.Module) -> nnx.Module:
    is_pytree = not jax.tree_util.all_leaves([model])
    return subclasses.view(model, lambda cls: _subclass(cls, is_pytree))


@functools.cache
def _subclass(cls: type, is_pytree: bool) -> type:
    methods = subclasses.wrapped_methods(cls, subclasses.own_methods(cls, nnx.Module), _run_method)
    return subclasses.subclass(cls, methods, pytree=is_pytree)


def _run_method(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The first of `args` is the module. Other arguments can hold variables too, as `nnx.Rngs` does."""
    return calls.run(lambda: method(*args, **kwargs), lambda: _fuse_method(method, (args, kwargs)))


def _fuse_method(method: Callable[..., Any], arguments: Any) -> Any:
    result, changed, added = calls.fused(lambda: _call_on_copy(method, arguments))
    state = _flat_state(arguments)
    for index, value in changed.items():
        state[index].set_raw_value(value)
    nnx.update(arguments, added)
    return result


def _call_on_copy(method: Callable[..., Any], arguments: Any) -> tuple[Any, dict[int, Any], nnx.State]:
    """The result, the values of the variables that changed, and the variables that are new."""
    args, kwargs = copy = calls.ordered_like(arguments, nnx.clone(arguments, graph=True))
    structure, state = nnx.graphdef(copy, graph=True), _flat_state(copy)
    before = [jax.tree.leaves(item) for item in state]
    try:
        result = method(*args, **kwargs)
    except errors.TraceContextError as error:  # It changes a module that it reaches through a closure.
        raise calls.Unfusable from error
    # A module or a variable in the result would be the copy's.
    calls.require_plain(result, is_leaf=lambda node: isinstance(node, nnx.Pytree | nnx.Variable))

    known = set(map(id, state))
    added = nnx.pop(copy, lambda _, item: isinstance(item, nnx.Variable) and id(item) not in known)
    if nnx.graphdef(copy, graph=True) != structure or not _identical(_flat_state(copy), state):
        raise calls.Unfusable
    changed = {
        index: item.get_raw_value()
        for index, item in enumerate(state)
        if not _identical(jax.tree.leaves(item), before[index])
    }
    return result, changed, added


def _flat_state(node: Any) -> list[Any]:
    """The variables themselves, and the arrays that are outside any variable."""
    return [item for _, item in nnx.to_flat_state(nnx.state(node, graph=True))]


def _identical(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
