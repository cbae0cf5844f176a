"""Sharding where it is part of an array's type: explicit axes, and the varying axes of `shard_map`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from .._passes.base import Axes, Dimensions, Pass
from .._passes.geometry import Shape
from .._passes.shards import Cut

# For the name of each dimension that is split, the mesh axes that split it.
Splits = dict[str, tuple[str, ...]]


def axis_names(entry: Any) -> tuple[str, ...]:
    """Of one entry of a PartitionSpec."""
    return tuple(jax.tree.leaves(entry))


def parts_of(mesh: Any, names: Iterable[str]) -> int:
    return Cut(tuple(names), mesh.shape).parts


def parts_along(value: Array, axis: int) -> int:
    """How many devices explicit axes split this axis among."""
    sharding = jax.typeof(value).sharding
    return parts_of(sharding.mesh, axis_names(sharding.spec[axis]))


def spec_of(dimensions: Dimensions, splits: Splits) -> P:
    return P(*(splits.get(name) if name else None for name in dimensions))


def find_splits(
    arrays: Sequence[tuple[Dimensions, Any]], order: Iterable[str], allows: Callable[[str, Any], bool]
) -> Splits:
    """Each dimension in turn is split as in the first of these specs that has mesh axes left for it."""
    splits: Splits = {}
    for wanted in order:
        taken = {name for names in splits.values() for name in names}
        entries = (entry for names, spec in arrays for name, entry in zip(names, spec) if name == wanted)
        for names in map(axis_names, entries):
            if names and taken.isdisjoint(names) and allows(wanted, names):
                splits[wanted] = names
                break
    return splits


def _explicit_mesh(types: Iterable[Any]) -> Any:
    return next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)


def explicit_splits(axes_of: Iterable[Axes], types: Sequence[Any], images: Iterable[Shape] = ()) -> Splits:
    """Along the batch and space. A type cannot be split unevenly, so the devices must divide `images` too."""
    if (mesh := _explicit_mesh(types)) is None:
        return {}
    named = [(axes.dimensions(t.shape), t) for axes, t in zip(axes_of, types)]
    shapes = [(names, t.shape) for names, t in named] + [(Axes.IMAGE.dimensions(s), s) for s in images]
    sizes = [(name, size) for names, shape in shapes for name, size in zip(names, shape) if name]

    def divides(dimension: str, names: Sequence[str]) -> bool:
        return all(size % parts_of(mesh, names) == 0 for name, size in sizes if name == dimension)

    return find_splits([(names, t.sharding.spec) for names, t in named], sorted(dict(sizes)), divides)


def image_shapes(pass_: Pass, *operands: Any) -> Iterator[Shape]:
    """Of the results. Lazy, since only explicit axes ask."""
    yield from (result.shape for result in pass_.results(*operands) if result.axes.has_space)


def result_types(pass_: Pass, *operands: ShapedArray) -> list[ShapedArray]:
    """`update` keeps the first operand's varying axes."""
    first = operands[0]
    splits = explicit_splits(pass_.operands().values(), operands)
    return [
        first.update(
            shape=r.shape,
            dtype=r.dtype,
            sharding=first.sharding.update(spec=spec_of(r.axes.dimensions(r.shape), splits)),
            weak_type=False,
        )
        for r in pass_.results(*operands)
    ]


def varying_axes(value: Array) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying


def vary_like(value: Array, axes: frozenset[Any]) -> Array:
    return lax.pcast(value, tuple(axes - varying_axes(value)), to="varying")


def reshard_like(value: Array, model: Array) -> Array:
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(value, sharding) if sharding.mesh.explicit_axes else value


def split_alike(axes_of: Sequence[Axes], values: Sequence[Any], images: Iterable[Shape] = ()) -> list[Any]:
    """Under explicit axes, splits all values as `explicit_splits` says. None stays None."""
    given = [(axes, jax.typeof(value)) for axes, value in zip(axes_of, values) if value is not None]
    if (mesh := _explicit_mesh(t for _, t in given)) is None:
        return list(values)
    splits = explicit_splits([axes for axes, _ in given], [t for _, t in given], images)
    return [
        None
        if value is None
        else jax.sharding.reshard(value, NamedSharding(mesh, spec_of(axes.dimensions(value.shape), splits)))
        for axes, value in zip(axes_of, values)
    ]


def align(axes_of: Sequence[Axes], values: Sequence[Any], images: Iterable[Shape] = ()) -> list[Any]:
    """Casts operands to the types that passes assume. The casts' transposes sum or split the gradients.

    Around a custom_vjp this must happen outside, or those transposes are lost.
    """
    axes = frozenset().union(*(varying_axes(value) for value in values if value is not None))
    return [None if v is None else vary_like(v, axes) for v in split_alike(axes_of, values, images)]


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
        axis_names=set(axis_names(members)),
    )(*operands)
    return outs, [0] * len(outs)
