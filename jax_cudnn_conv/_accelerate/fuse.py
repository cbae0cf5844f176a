"""`fuse`: traces a pure function, and runs it with its convolutions and what surrounds them replaced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching

from .._base import jax_internals
from .._fusion.chain import open_ends
from .lax.reroute import reroute
from .programs import run_fused

Args = ParamSpec("Args")
Result = TypeVar("Result")
Program = Callable[..., Sequence[Array]]  # From arrays to arrays.


class Skeleton:
    """A pytree without its arrays."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._size = len(leaves)
        self._static = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}

    @staticmethod
    def arrays(tree: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(tree) if _is_array(leaf)]

    def filled(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [self._static[i] if i in self._static else next(remaining) for i in range(self._size)]
        return jax.tree.unflatten(self._structure, leaves)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def fuse(fn: Callable[Args, Result]) -> Callable[Args, Result]:
    """Returns `fn` with its convolutions, norms, activations, pools and upsampling fused.

    The results and their gradients are `fn`'s, within the rounding of their type. What is not recognised
    stays as it was, and `explain` says what that is.

    Args:
        fn: a pure function, as for `jax.checkpoint`. Put the result inside `jax.grad`, since it is the
            forward computation that is read. Leaves of its arguments and results that are not arrays
            are static.
    """
    if not callable(fn):
        raise TypeError(f"fuse needs a function or another callable, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def fused(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        arguments, results = Skeleton((args, kwargs)), []

        def program(*arrays: Array) -> list[Array]:
            args, kwargs = arguments.filled(arrays)
            result = fn(*args, **kwargs)
            results.append(Skeleton(result))
            return Skeleton.arrays(result)

        arrays = _run(program, Skeleton.arrays((args, kwargs)))
        return results[0].filled(arrays)

    return fused


def _run(program: Program, arrays: Sequence[Array]) -> Sequence[Array]:
    if jax_internals.is_directly_under_vmap():
        with open_ends(True):
            traced = jax.make_jaxpr(program)(*arrays)
        # What the program closes over may be mapped too, so it becomes an operand.
        with_constants = jax.make_jaxpr(
            lambda consts, arrays: jax.core.eval_jaxpr(traced.jaxpr, consts, *arrays)
        )
        return _mapped_p.bind(*traced.consts, *arrays, traced=with_constants(traced.consts, arrays))
    with open_ends(True):
        traced = jax.make_jaxpr(reroute(program))(*arrays)
    return run_fused(traced, *arrays)


def _run_mapped(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, traced: Any) -> Any:
    """A model that is written for one sample is read with its batch, so that it fuses like any other."""
    batched, result_dims = jax_internals.batched(traced, axis, dims)
    return _run(core.jaxpr_as_fun(batched), operands), result_dims


# It is bound only directly under vmap, so it needs no other rule.
_mapped_p = core.Primitive("jcc_fuse")
_mapped_p.multiple_results = True
batching.fancy_primitive_batchers[_mapped_p] = _run_mapped
