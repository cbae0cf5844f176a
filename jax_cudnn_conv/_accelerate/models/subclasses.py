"""For Flax and Equinox, an accelerated model is an instance of a subclass that wraps the model's methods.

These frameworks rebuild a model from its class, in `clone`, `merge` or `unflatten`, so only a class lasts.
The subclass has the same name and fields, and therefore the same variables under the same paths.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from . import accelerate

# Runs `method(model, *args, **kwargs)`, given all of these.
Runner = Callable[..., Any]


class Accelerated:
    """Marks these subclasses."""

    __slots__ = ()


def own_methods(cls: type, base: type) -> list[str]:
    """The names of `__call__` and of the public methods that `cls` adds to its framework's `base`."""
    fields = getattr(cls, "__dataclass_fields__", ())
    names = [name for name in dir(cls) if not (name.startswith("_") or hasattr(base, name) or name in fields)]
    return [name for name in ("__call__", *names) if _is_method(cls, name)]


def wrapped_methods(cls: type, names: Iterable[str], runner: Runner) -> dict[str, Callable[..., Any]]:
    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method, updated=())
        def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return runner(method, self, *args, **kwargs)

        return wrapped

    return {name: wrap(getattr(cls, name)) for name in names}


def subclass(cls: Any, methods: dict[str, Callable[..., Any]], **keywords: Any) -> type:
    """`keywords` are those of a `class` statement."""

    def equals(self: Any, other: Any) -> Any:
        return self is other or cls.__eq__(self, other)

    def hash_or_identity(self: Any) -> int:
        try:
            return cls.__hash__(self)
        except TypeError:  # The model holds arrays or lists, and `jax.jit` hashes what it is given.
            return object.__hash__(self)

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, which here leads to the model's own class.
        return accelerate, (_instance(cls, dict(vars(self))),)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    members = names | methods
    new: Any = types.new_class(cls.__name__, (cls, Accelerated), keywords, lambda body: body.update(members))
    # Set afterwards, so that the framework neither replaces nor wraps them.
    new.__eq__, new.__hash__, new.__reduce_ex__ = equals, hash_or_identity, reduce
    return new


def view(model: Any, subclass_of: Callable[[type], type]) -> Any:
    """An instance of the subclass that shares all of `model`'s attributes."""
    if isinstance(model, Accelerated):
        return model
    return _instance(subclass_of(type(model)), vars(model))


def _instance(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    object.__setattr__(instance, "__dict__", attributes)
    return instance


def _is_method(cls: type, name: str) -> bool:
    """Also true of a transformed function, such as `nnx.jit`'s, which binds as a plain one does."""
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return callable(member) and hasattr(type(member), "__get__") and not isinstance(member, staticmethod)
