"""Traces a function that may change a model, and leaves the model as it was.

What the function writes into a model's state counts as its result, so passes that only serve an update stay.
"""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._base import jax_internals


@contextlib.contextmanager
def _keras_variables_kept(written: list[Any]) -> Iterator[None]:
    if "keras" not in sys.modules:
        yield
        return
    with sys.modules["keras"].StatelessScope() as scope:
        yield
    written += scope.state_mapping.values()


@contextlib.contextmanager
def _nnx_variables_kept(written: list[Any], outer: jax.core.Trace) -> Iterator[None]:
    """A function can reach a module in any way, so this remembers all that exist."""
    if not (nnx := sys.modules.get("flax.nnx")):
        yield
        return
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if {nnx.Variable, nnx.Pytree} & {*kind.__mro__}}
    found = [item for item in everything if type(item) in kinds]
    values = [(item, item.get_raw_value()) for item in found if isinstance(item, nnx.Variable)]
    attributes = [(item, dict(vars(item))) for item in found if not isinstance(item, nnx.Variable)]
    # NNX lets a module change only under the trace that made it.
    with jax_internals.passing_for(outer):
        try:
            yield
        finally:
            for variable, before in values:
                if variable.get_raw_value() is not before:
                    written.append(variable.get_raw_value())
                    variable.set_raw_value(before)
            for module, before in attributes:
                if list(map(id, vars(module).values())) != list(map(id, before.values())):
                    vars(module).clear()
                    vars(module).update(before)


def trace_without_effect(fn: Callable[..., Any], args: Any, kwargs: Any) -> core.Jaxpr:
    """The jaxpr, without the equations that neither a result nor a model's state needs."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")}
    with core.take_current_trace() as outer:
        pass

    def call(arrays: dict[int, Any]) -> list[Any]:
        written: list[Any] = []
        with _keras_variables_kept(written), _nnx_variables_kept(written, outer):
            args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            result = fn(*args, **kwargs)
        return [leaf for leaf in jax.tree.leaves((result, args, kwargs, written)) if _is_result(leaf)]

    jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _is_result(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and isinstance(leaf.aval, jax.core.ShapedArray)
