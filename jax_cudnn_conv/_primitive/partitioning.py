"""Runs a pass on each device's shards. Left alone, XLA gathers a custom call's operands onto every device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding

from .._passes.base import BATCH, SPACE, Dimensions, Pass, Result, RunPass
from .._passes.geometry import Shape
from .._passes.shards import Cut, Shard
from .collectives import Peers
from .sharding import Splits, explicit_splits, find_splits, parts_of, spec_of


class _Whole(NamedTuple):
    """A pass on whole arrays, with the dimensions that may be split."""

    pass_: Pass
    shapes: list[Shape]
    results: list[Result]
    of_operands: list[Dimensions]
    of_results: list[Dimensions]

    @classmethod
    def of(cls, pass_: Pass, operands: Sequence[Any]) -> "_Whole":
        shapes, results = [operand.shape for operand in operands], pass_.results(*operands)
        of_operands = [
            pass_.dimensions(*item, shape) for item, shape in zip(pass_.operands().items(), shapes)
        ]
        of_results = [pass_.dimensions(result.name, result.axes, result.shape) for result in results]
        return cls(pass_, shapes, results, of_operands, of_results)

    def specs(self, splits: Splits) -> list[tuple[jax.P, ...]]:
        """The operands' and the results'."""
        return [tuple(spec_of(names, splits) for names in of) for of in (self.of_operands, self.of_results)]

    def on_shards(self, run: RunPass, mesh: Any, splits: Splits, *operands: Array) -> tuple[Array, ...]:
        shards = [
            Shard(operand, shape, tuple(Cut(splits.get(name or "", ()), mesh.shape) for name in names))
            for operand, shape, names in zip(operands, self.shapes, self.of_operands)
        ]
        outs = self.pass_.on_shards(run, *shards)
        for i, (result, names) in enumerate(zip(self.results, self.of_results)):
            lacked = [axes for name, axes in splits.items() if _is_of_pixels(name) and name not in names]
            if result.combine and lacked:
                peers = Peers(sum(lacked, ()))
                outs[i] = peers.sum(outs[i]) if result.combine == "sum" else peers.merge_moments(outs[i])
        return tuple(outs)

    def automatic_splits(self, mesh: Mesh, arrays: Sequence[Any]) -> Splits:
        """From the shardings that XLA has given the operands and then the results.

        Pixels have the first claim on a mesh axis. Next come channels that two operands split alike, which
        costs no gathering, and then the results' channels.
        """
        named = self.of_operands + self.of_results
        specs = [_spec(array.sharding, len(array.shape), mesh) for array in arrays]
        given = [item for names, spec in zip(self.of_operands, specs) for item in zip(names, spec)]
        alike = {name for name, axes in given if axes and given.count((name, axes)) > 1}
        kept = _names(self.of_results)
        sizes = [item for names, array in zip(named, arrays) for item in zip(names, array.shape)]
        empty = {name for name, size in sizes if size == 0}

        def precedence(name: str) -> tuple[Any, ...]:
            return (0, name) if _is_of_pixels(name) else (1, name not in alike, name not in kept, name)

        def allows(name: str, axes: Sequence[str]) -> bool:
            own_sizes = {size for of, size in sizes if of == name}
            return self.pass_.may_split(name, own_sizes, parts_of(mesh, axes))

        return find_splits(list(zip(named, specs)), sorted(_names(named) - empty, key=precedence), allows)

    def sharding_rule(self) -> dict[str, Any]:
        """As in einsum. A dimension without a name gets one of its own, so its sharding does not spread."""
        terms = [
            " ".join(name or f"a{i}d{dim}" for dim, name in enumerate(names))
            for i, names in enumerate(self.of_operands + self.of_results)
        ]
        count = len(self.of_operands)
        return {
            "sharding_rule": f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}",
            "reduction_factors": tuple(sorted(_names(self.of_operands) - _names(self.of_results))),
        }


@functools.lru_cache(maxsize=256)
def _spec(sharding: jax.sharding.Sharding | None, rank: int, mesh: Mesh) -> list[list[str]]:
    """The whole mesh axes along which XLA splits each dimension.

    After a reshape XLA may split along a part of an axis, on which JAX's own decoding raises.
    """
    if sharding is None or mesh.empty:
        return []
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    starts = np.array([[part.start or 0 for part in slices[device]] for device in mesh.devices.flat])
    steps = {}
    for axis, name in enumerate(mesh.axis_names):
        along = np.diff(starts.reshape(*mesh.devices.shape, rank), axis=axis).reshape(-1, rank)
        if len(along) and (along == along[0]).all():
            steps[name] = along[0]
    return [
        sorted((name for name in steps if steps[name][dim]), key=lambda name: -steps[name][dim])
        for dim in range(rank)
    ]


def _names(arrays: Sequence[Dimensions]) -> set[str]:
    return {name for names in arrays for name in names if name}


def _is_of_pixels(dimension: str) -> bool:
    return dimension.startswith((BATCH, SPACE))


def under_explicit_axes(pass_: Pass, run: RunPass, *operands: Array) -> Sequence[Array]:
    """Automatic axes in such a mesh cannot be asked what they split, so they are taken to split the batch."""
    whole, types = _Whole.of(pass_, operands), [jax.typeof(operand) for operand in operands]
    mesh, splits = types[0].sharding.mesh, explicit_splits(pass_.operands().values(), types)
    if mesh.auto_axes and operands[0].shape[0] % parts_of(mesh, mesh.auto_axes) == 0:
        splits.setdefault(BATCH, mesh.auto_axes)
    ins, outs = whole.specs(splits)
    on_shards = functools.partial(whole.on_shards, run, mesh, splits)
    return jax.shard_map(on_shards, mesh=mesh, in_specs=ins, out_specs=outs)(*operands)


def _under_automatic_axes(pass_: Pass, run: RunPass, fingerprint: str, *operands: Array) -> Sequence[Array]:
    whole = _Whole.of(pass_, operands)

    def partition(mesh: Mesh, operands: Any, results: Any) -> tuple[Any, ...]:
        # Automatic axes are known only now, while compiling.
        splits = whole.automatic_splits(mesh, [*operands, *results])
        ins, outs = (tuple(NamedSharding(mesh, spec) for spec in specs) for specs in whole.specs(splits))
        return mesh, functools.partial(whole.on_shards, run, mesh, splits), outs, ins

    call = custom_partitioning(lambda *operands: tuple(run(pass_, *operands)))
    call.def_partition(partition, decode_shardings=False, **whole.sharding_rule())
    with set_xla_metadata(jcc=fingerprint):  # The persistent cache's key cannot see into `partition`.
        return call(*operands)


def partitioned(
    pass_: Pass, run: RunPass, fingerprint: str, program_mesh: Any, *operands: Array
) -> Sequence[Array]:
    """Gives `run` each device's passes, in a program for several devices."""
    mesh = jax.typeof(operands[0]).sharding.mesh
    # custom_partitioning fails to compile under a mesh with explicit axes, even inside `auto_axes`.
    if mesh.explicit_axes or (mesh.auto_axes and program_mesh is not None and program_mesh.explicit_axes):
        return under_explicit_axes(pass_, run, *operands)
    if not mesh.manual_axes:
        return _under_automatic_axes(pass_, run, fingerprint, *operands)
    # Inside the caller's shard_map. XLA would gather a native call's operands along any axes that are left.
    if parts_of(mesh, mesh.auto_axes) > 1 and not pass_.options.implementation:
        pass_ = dataclasses.replace(pass_, options=dataclasses.replace(pass_.options, implementation="xla"))
    return run(pass_, *operands)
