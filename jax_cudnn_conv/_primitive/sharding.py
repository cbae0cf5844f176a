"""Keeps a pass split along the batch. Left alone, XLA gathers a custom call's operands onto every device."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding

from .._passes.base import Axes, Pass, Result
from .collectives import Peers

Runner = Callable[..., Sequence[Array]]


def _specs(axes_of: Iterable[Axes], batch: Any) -> tuple[P, ...]:
    return tuple(P() if axes.batch is None else P(*[None] * axes.batch, batch) for axes in axes_of)


def _result_specs(results: Sequence[Result], batch: Any) -> tuple[P, ...]:
    return _specs([result.axes for result in results], batch)


def _batch_split(axes_of: Iterable[Axes], specs: Iterable[Any]) -> Any:
    """The mesh axes that split the batch, if any."""
    splits = (
        spec[axes.batch]
        for axes, spec in zip(axes_of, specs)
        if axes.batch is not None and len(spec) > axes.batch
    )
    return next(filter(None, splits), None)


def _explicit_batch(axes_of: Iterable[Axes], types: Sequence[Any]) -> Any:
    return _batch_split(axes_of, [t.sharding.spec for t in types])


def result_types(pass_: Pass, *operands: ShapedArray) -> list[ShapedArray]:
    """Explicit sharding and shard_map's varying axes are part of a type. `update` keeps the latter."""
    first, results = operands[0], pass_.results(*operands)
    specs = _result_specs(results, _explicit_batch(pass_.operands().values(), operands))
    return [
        first.update(shape=r.shape, dtype=r.dtype, sharding=first.sharding.update(spec=spec), weak_type=False)
        for r, spec in zip(results, specs)
    ]


def varying_axes(value: Array) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying


def vary_like(value: Array, axes: frozenset[Any]) -> Array:
    return lax.pcast(value, tuple(axes - varying_axes(value)), to="varying")


def reshard_like(value: Array, model: Array) -> Array:
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(value, sharding) if sharding.mesh.explicit_axes else value


def split_by_batch(axes_of: Sequence[Axes], values: Sequence[Any]) -> list[Any]:
    """Under explicit axes, splits data along the batch alone and makes the rest whole. None stays None."""
    is_present = [value is not None for value in values]
    types = [jax.typeof(value) for value in values if value is not None]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return list(values)
    batch = _explicit_batch([axes for axes, present in zip(axes_of, is_present) if present], types)
    return [
        jax.sharding.reshard(value, NamedSharding(mesh, spec)) if present else None
        for value, spec, present in zip(values, _specs(axes_of, batch), is_present)
    ]


def align(axes_of: Sequence[Axes], values: Sequence[Any]) -> list[Any]:
    """Casts operands to the types that passes assume. The casts' transposes sum or split the gradients.

    Around a custom_vjp this must happen outside, or those transposes are lost.
    """
    axes = frozenset().union(*(varying_axes(value) for value in values if value is not None))
    return [None if value is None else vary_like(value, axes) for value in split_by_batch(axes_of, values)]


def align_images(axes_of: Sequence[Axes], values: Sequence[Any], parameters: Any) -> list[Any]:
    """`align`, for values that will meet these parameters. The parameters themselves stay as they are."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(parameters)))
    return align(axes_of, [vary_like(values[0], axes), *values[1:]])


def batch_locally(rule: Callable[..., Any], operands: Sequence[Array], dims: Sequence[Any]) -> Any:
    """Applies a vmap rule. Where explicit axes split the mapped axis, each device takes its own members."""
    sharding, dim = next((jax.typeof(v).sharding, dim) for v, dim in zip(operands, dims) if dim is not None)
    if not (members := sharding.spec[dim]):
        return rule(operands, dims)

    def on_members(*operands: Array) -> list[Array]:
        return [jnp.moveaxis(out, dim, 0) for out, dim in zip(*rule(operands, dims))]

    outs = jax.shard_map(
        on_members,
        mesh=sharding.mesh,
        in_specs=tuple(P() if dim is None else P(*[None] * dim, members) for dim in dims),
        out_specs=P(members),
        axis_names=set(jax.tree.leaves(members)),
    )(*operands)
    return outs, [0] * len(outs)


def _on_shards(pass_: Pass, run: Runner, batch: Any, *operands: Array) -> tuple[Array, ...]:
    outputs = run(*operands)
    if not batch:
        return tuple(outputs)
    combine = {"sum": Peers(batch).sum, "moments": Peers(batch).merge_moments}
    return tuple(
        combine[result.combine](out) if result.combine and result.axes.batch is None else out
        for result, out in zip(pass_.results(*operands), outputs)
    )


def _sharding_rule(pass_: Pass, operands: Sequence[Array]) -> tuple[str, tuple[str, ...]]:
    """As in einsum. Only n, the batch, is shared, so no other dimension's sharding propagates."""
    results = pass_.results(*operands)
    arrays: list[tuple[Axes, Any]] = [
        *zip(pass_.operands().values(), operands),
        *((r.axes, r) for r in results),
    ]
    terms = [
        " ".join("n" if axis == axes.batch else f"a{i}d{axis}" for axis in range(len(array.shape)))
        for i, (axes, array) in enumerate(arrays)
    ]
    reduced = arrays[0][0].batch is not None and all(r.axes.batch is None for r in results)
    return f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}", ("n",) * reduced


def _if_even(size: int, mesh: Any, axes: Any) -> Any:
    """XLA pads uneven shards with garbage, which a sum would take in."""
    return None if not axes or size % math.prod(mesh.shape[name] for name in jax.tree.leaves(axes)) else axes


def partitioned(
    pass_: Pass, run: Runner, fingerprint: str, program_mesh: Any, *operands: Array
) -> Sequence[Array]:
    """Calls `run` on each shard of the batch, in a program for several devices."""
    axes_of, results = pass_.operands().values(), pass_.results(*operands)
    types = [jax.typeof(operand) for operand in operands]
    mesh, size = types[0].sharding.mesh, operands[0].shape[0]
    # custom_partitioning fails to compile under a mesh with explicit axes, even inside `auto_axes`.
    if mesh.explicit_axes or (mesh.auto_axes and program_mesh is not None and program_mesh.explicit_axes):
        batch = _explicit_batch(axes_of, types) or _if_even(size, mesh, mesh.auto_axes)
        return jax.shard_map(
            functools.partial(_on_shards, pass_, run, batch),
            mesh=mesh,
            in_specs=_specs(axes_of, batch),
            out_specs=_result_specs(results, batch),
        )(*operands)
    if mesh.manual_axes:  # Inside the caller's shard_map: already one shard.
        return run(*operands)

    def partition(mesh: Mesh, shards: Any, _: Any) -> tuple[Any, ...]:
        # Automatic axes are known only now, while compiling.
        specs = [shard.sharding.spec if isinstance(shard.sharding, NamedSharding) else () for shard in shards]
        batch = _if_even(size, mesh, _batch_split(axes_of, specs))
        ins, outs = (
            tuple(NamedSharding(mesh, spec) for spec in group)
            for group in (_specs(axes_of, batch), _result_specs(results, batch))
        )
        return mesh, functools.partial(_on_shards, pass_, run, batch), outs, ins

    rule, reduced = _sharding_rule(pass_, operands)
    call = custom_partitioning(lambda *operands: tuple(run(*operands)))
    call.def_partition(partition, sharding_rule=rule, reduction_factors=reduced)
    with set_xla_metadata(jcc=fingerprint):  # The persistent cache's key cannot see into `partition`.
        return call(*operands)
