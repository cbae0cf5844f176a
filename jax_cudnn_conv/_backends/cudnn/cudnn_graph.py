"""cuDNN graphs as text, which cpp/cudnn/graph.cc reads, and the engines that can run them.

The text goes into the custom call's attributes. So it is part of JAX's cache key, and an executable that
was compiled elsewhere can rebuild its plan from it.
"""

import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.base import accumulator_type
from ..._passes.geometry import Shape
from .. import native

# Without a device no engine can be asked what it needs. The handler takes the first that fits this.
_WORKSPACE_WITHOUT_A_DEVICE = 256 * 2**20

_builders = concurrent.futures.ThreadPoolExecutor(8, "jax_cudnn_conv")


class Tensor(NamedTuple):
    """Shapes are in the order of memory, so channels last."""

    number: int  # From 1 for the call's operands and then its results; negative for one inside the graph.
    shape: Shape
    dtype: np.dtype
    in_order: bool = False  # cuDNN gets the dimensions as they are, rather than with the last one second.
    repeated: bool = False  # Memory holds one slice of the first dimension, which stands for all.

    def __str__(self) -> str:
        last = len(self.shape) - 1
        order = range(last + 1) if self.in_order else [0, last, *range(1, last)]
        dims, strides = (
            [self.shape[axis] for axis in order],
            [math.prod(self.shape[axis + 1 :]) for axis in order],
        )
        strides[0] *= not self.repeated
        return f"{self.number} {np.dtype(self.dtype)} {listed(dims)} {listed(strides)}"


Step = tuple[str, Sequence[Tensor], Sequence[Any]]  # An operation, its further inputs and its parameters.


def listed(values: Sequence[int]) -> str:
    return " ".join(map(str, [len(values), *values]))


class GraphWriter:
    def __init__(self, dtype: Any, forbidden_notes: Iterable[str], blocked_engines: Iterable[int]) -> None:
        self._compute = accumulator_type(dtype)
        self._buffers, self._virtual = itertools.count(1), itertools.count(-1, -1)
        gpu = native.gpu()
        self._lines = [f"# for cuDNN {gpu.cudnn if gpu else 9}", f"compute {self._compute}"]
        self._lines += [f"forbid {note}" for note in forbidden_notes] + [
            f"block {n}" for n in blocked_engines
        ]

    def buffer(self, shape: Shape, dtype: Any, in_order: bool = False) -> Tensor:
        return Tensor(next(self._buffers), shape, dtype, in_order)

    def virtual(self, like: Tensor) -> Tensor:
        return like._replace(number=next(self._virtual), dtype=self._compute)

    def input(self, shape: Shape, dtype: Any, in_order: bool = False, repeated: bool = False) -> Tensor:
        tensor = self.buffer(shape, dtype, in_order)._replace(repeated=repeated)
        self._lines.append(f"input {tensor}")
        return tensor

    def node(self, op: str, inputs: Sequence[Tensor], parameters: Sequence[Any], *outputs: Tensor) -> Tensor:
        self._lines.append(
            " ".join(map(str, [op, *(tensor.number for tensor in inputs), *parameters, *outputs]))
        )
        return outputs[0]

    def chain(self, first: Tensor, steps: Sequence[Step], out: Tensor) -> None:
        """Nodes that each take the last one's output as their first input, ending in `out`."""
        for i, (op, others, parameters) in enumerate(steps, 1):
            first = self.node(op, [first, *others], parameters, out if i == len(steps) else self.virtual(out))

    def __str__(self) -> str:
        return "\n".join(self._lines)


class Engine(NamedTuple):
    name: str  # Empty without a device.
    compiled_at_runtime: bool = False


@functools.lru_cache(maxsize=1024)
def engines(graph: str) -> list[Engine]:
    """In the order of cuDNN's heuristic."""
    gpu = native.gpu()
    if gpu is None:
        return [Engine("")]
    try:
        return list(itertools.starmap(Engine, native.extension().list_engines(gpu.ordinal, graph)))
    except ValueError as error:
        raise UnsupportedError(f"cuDNN has no engine: {' '.join(str(error).split())[:400]}") from None


def on_tensor_cores(graph: str) -> set[str]:
    try:
        return {engine.name for engine in engines(f"{graph}\nrequire tensor_core")}
    except UnsupportedError:
        return set()


def build(graph: str, engine: str, limit: int) -> int:
    """Builds the plan, and returns the bytes of its workspace."""
    gpu = native.gpu()
    if gpu is None:
        return min(limit, _WORKSPACE_WITHOUT_A_DEVICE)
    try:
        return native.extension().build_plan(gpu.ordinal, graph, engine, limit)
    except RuntimeError as error:
        raise UnsupportedError(str(error)) from None


def build_ahead(graph: str, engine: str, workspace: int) -> None:
    """Starts a build while XLA compiles, since some take seconds. The handler reports any failure."""
    _builders.submit(build, graph, engine, workspace)


def caller(
    op: str, graph: str, engine: str, workspace: int, results: Sequence[Any]
) -> Callable[..., list[Array]]:
    """The custom call of a convolution pass's graph, as a function of its operands and any layouts."""
    build_ahead(graph, engine, workspace)
    attributes = {"graph": graph, "engine": engine}
    return functools.partial(
        native.call, f"cudnn_conv_{op}", results, attributes=attributes, workspace=workspace
    )


def forget(graph: str, engine: str) -> None:
    """Frees a plan that is not wanted after all, unless an executable holds it."""
    if gpu := native.gpu():
        native.extension().forget_plan(gpu.ordinal, graph, engine)
