"""Linear maps of pixels along each axis, such as bilinear resizing and circular padding."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .base import Axes, Result, RunPass, accumulator_type, is_zero
from .geometry import ceil_div
from .norm import PerChannelPass
from .shards import Shard

TYPES = (jnp.float16, jnp.bfloat16, jnp.float32)  # No wider than a tap's weight.

_TAP = np.dtype([("source", np.int32), ("weight", np.float32)])  # As in cpp/kernels/resample/args.h.
_NO_TAP = np.array((-1, 0), _TAP)


@dataclasses.dataclass(frozen=True, repr=False)
class Taps:
    """The pixels that each output reads along one axis, with their weights."""

    inputs: int
    outputs: int
    data: bytes  # Unlike an array, they can be hashed.

    @classmethod
    def of(cls, shape: tuple[int, int], sources: Any, targets: Any, weights: Any) -> "Taps":
        """From the entries of a sparse matrix whose shape is (inputs, outputs)."""
        order = np.lexsort((sources, targets))
        rows = targets[order]
        columns = np.arange(rows.size) - np.searchsorted(rows, rows)
        table = np.full((shape[1], columns.max(initial=0) + 1), _NO_TAP)
        table["source"][rows, columns], table["weight"][rows, columns] = sources[order], weights[order]
        return cls(*shape, table.tobytes())

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Taps":
        sources, targets = np.nonzero(matrix)
        return cls.of(matrix.shape, sources, targets, matrix[sources, targets])

    @classmethod
    def copying(cls, inputs: int, sources: np.ndarray) -> "Taps":
        return cls.of((inputs, sources.size), sources, np.arange(sources.size), np.ones(sources.size))

    @classmethod
    def identity(cls, size: int) -> "Taps":
        return cls.copying(size, np.arange(size))

    @property
    def table(self) -> np.ndarray:
        """A row for each output, filled up with sources of -1."""
        return np.frombuffer(self.data, _TAP).reshape(self.outputs, -1)

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.table["source"] >= 0))

    @functools.cached_property
    def is_identity(self) -> bool:
        return self == Taps.identity(self.inputs)

    def transposed(self) -> "Taps":
        is_real = self.table["source"] >= 0
        taps = self.table[is_real]
        return Taps.of((self.outputs, self.inputs), np.nonzero(is_real)[0], taps["source"], taps["weight"])

    def __repr__(self) -> str:
        return f"Taps({self.inputs} to {self.outputs}, {hashlib.sha256(self.data).hexdigest()[:16]})"


def _weighted_sum(x: Array, dim: int, sources: Any, weights: Any) -> Array:
    """The tables are (outputs, taps). What only fills a row up must not spread a NaN."""
    shape = (*[1] * dim, *sources.shape, *[1] * (x.ndim - dim - 1))
    terms = jnp.take(x, sources, dim, mode="clip") * weights.astype(x.dtype).reshape(shape)
    return jnp.where(sources.reshape(shape) >= 0, terms, 0).sum(dim + 1)


def _across_devices(x: Shard, dim: int, taps: Taps) -> Array:
    """Each device has taps of its own. It fetches as much from a neighbour as any device needs from its."""
    cut, own_outputs = x.cuts[dim], ceil_div(taps.outputs, x.cuts[dim].parts)
    tables = np.full((cut.parts, own_outputs, taps.table.shape[1]), _NO_TAP)
    tables.reshape(cut.parts * own_outputs, -1)[: taps.outputs] = taps.table
    is_real = tables["source"] >= 0
    owners, offsets = np.divmod(tables["source"], x.data.shape[dim])
    distances = owners - np.arange(cut.parts)[:, None, None]
    pieces, places = [x.data], np.where(is_real, offsets, -1)
    for distance in np.unique(distances[is_real & (distances != 0)]).tolist():
        is_there = is_real & (distances == distance)
        first, last = int(offsets[is_there].min()), int(offsets[is_there].max())
        places[is_there] += sum(piece.shape[dim] for piece in pieces) - first
        pieces.append(cut.from_neighbour(lax.slice_in_dim(x.data, first, last + 1, axis=dim), distance))
    own = (jnp.asarray(table)[cut.own_part()] for table in (places, tables["weight"]))
    return _weighted_sum(lax.concatenate(pieces, dim).astype(accumulator_type(x.dtype)), dim, *own)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resample(PerChannelPass):
    """Applies each spatial axis's taps, in the accumulator's type. Its adjoint gathers too."""

    name = "resample"
    axes: tuple[Taps, ...]

    def operands(self) -> dict[str, Axes]:
        return {"x": Axes.IMAGE}

    def results(self, *operands: Any) -> list[Result]:
        (x,) = operands
        return [Result("y", (x.shape[0], *(taps.outputs for taps in self.axes), x.shape[-1]), x.dtype)]

    def tables(self) -> dict[str, np.ndarray]:
        axes = [*[Taps.identity(1)] * (3 - len(self.axes)), *self.axes]
        words = (taps.table.view(np.uint32).reshape(taps.outputs, -1, 2) for taps in axes)
        return dict(zip(("depth", "height", "width"), words, strict=True))

    def adjoint(self) -> "Resample":
        return dataclasses.replace(self, axes=tuple(taps.transposed() for taps in self.axes))

    def twin(self, *operands: Array) -> list[Array]:
        (x,) = operands
        y = x.astype(accumulator_type(x.dtype))
        for dim, taps in enumerate(self.axes, 1):
            if not taps.is_identity:
                y = _weighted_sum(y, dim, taps.table["source"], taps.table["weight"])
        return [y.astype(x.dtype)]

    def tangents(
        self, run: RunPass, results: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any]
    ) -> list[Array]:
        return run(self, *tangents)

    def cotangents(self, run: RunPass, of_results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        return [None] if is_zero(of_results[0]) else run(self.adjoint(), *of_results)

    def on_shards(self, run: RunPass, *operands: Shard) -> list[Array]:
        """Devices run one program, so XLA applies the taps that differ between them."""
        (x,), axes = operands, list(self.axes)
        for dim, taps in enumerate(self.axes, 1):
            if x.cuts[dim].parts > 1:
                if not taps.is_identity:
                    x = x.holding(_across_devices(x, dim, taps))
                axes[dim - 1] = Taps.identity(x.data.shape[dim])
        is_done = all(taps.is_identity for taps in axes)
        (y,) = [x.data] if is_done else run(dataclasses.replace(self, axes=tuple(axes)), x.data)
        return [y.astype(operands[0].dtype)]
