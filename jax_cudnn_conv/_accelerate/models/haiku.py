"""Haiku: `apply` is a pure function, or after `multi_transform` a pytree of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from . import calls


class _Apply:
    def __init__(self, apply: Callable[..., Any]) -> None:
        functools.update_wrapper(self, apply)
        self._apply = apply

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return calls.run_pure(self._apply, *args, **kwargs)


def accelerate(model: Any) -> Any:
    if all(isinstance(apply, _Apply) for apply in jax.tree.leaves(model.apply)):
        return model
    return model._replace(apply=calls.map_leaves(_Apply, model.apply))
