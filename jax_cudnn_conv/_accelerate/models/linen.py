"""Flax Linen: `apply` is a pure function. The methods of a submodule or a bound module are lifted."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from flax import linen as nn
from flax.core import lift
from flax.linen.transforms import lift_transform

from . import calls, subclasses


def accelerate(model: nn.Module) -> nn.Module:
    accelerated = subclasses.view(model, _subclass)
    if model.scope is not None and accelerated is not model:
        # Its submodules refer to their parent weakly, and would be adopted again if it were freed.
        weakref.finalize(accelerated, lambda parent: None, model)
    return accelerated


@functools.cache
def _subclass(cls: type) -> type:
    names = subclasses.own_methods(cls, nn.Module)
    # A method marked `nowrap` is a helper that runs in its caller's module.
    names = [name for name in names if not hasattr(getattr(cls, name), "nowrap")]
    methods = subclasses.wrapped_methods(cls, names, _run_method)
    methods |= subclasses.wrapped_methods(cls, ["apply"], calls.run_pure)
    return subclasses.subclass(cls, {name: nn.nowrap(method) for name, method in methods.items()})


def _run_method(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain = functools.partial(method, module, *args, **kwargs)
    if module.scope is None or module.is_initializing():
        return plain()
    return calls.run(plain, lambda: _fuse_method(method, module, args, kwargs))


def _fuse_method(method: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    @functools.wraps(method)
    def lifted(inner: nn.Module, /, *inner_args: Any, **inner_kwargs: Any) -> Any:
        inner_args, inner_kwargs = calls.ordered_like((args, kwargs), (inner_args, inner_kwargs))
        result = method(inner, *inner_args, **inner_kwargs)
        calls.require_plain(result)
        return result

    counters = [(table, dict(table)) for table in _tables(module.scope.rng_counters)]
    try:
        return lift_transform(_fuse_scopes, lifted)(module, *args, **kwargs)
    except calls.Unfusable:
        # The call will run again, and must draw the keys that it would have drawn at first.
        for table, before in counters:
            table.clear()
            table.update(before)
        raise


def _fuse_scopes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`fused` as a transformation of Flax's core, with every collection and every random stream."""

    def packed(
        make_scopes: Any, variables_of: Any, variables: Any, rngs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def compute() -> Any:
            scopes = make_scopes(variables, rngs)
            return function(scopes, *args, **kwargs), variables_of(scopes)

        return calls.fused(compute)

    return lift.pack(packed, (True,), (True,), (True,), enable_kwargs=True)


def _tables(counters: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    yield counters
    for value in counters.values():
        if isinstance(value, dict):
            yield from _tables(value)
