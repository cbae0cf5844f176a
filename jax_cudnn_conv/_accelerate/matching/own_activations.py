"""Reads elementwise work that has no name as a program that a kernel can carry."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._passes.activations import OWN, Activation
from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.geometry import Shape
from ..._passes.norm import stack_rows
from ..._passes.scalar.program import make_program
from ..._passes.scalar.reading import Unreadable
from ..graphs import numbers
from ..graphs.graph import Graph, Value, define
from ..graphs.regions import Region, Regions
from .affine import as_row, coefficients_of, is_per_channel, parent

_LONGEST = 24  # Nodes.
_MOST_OPERANDS = 3  # Each takes registers in every pass.


def _is_operand(value: Value) -> bool:
    return is_per_channel(value) and value.dtype in FLOAT_TYPES


def _starts_affine(region: Region) -> bool:
    first, *others = (node for node in region.nodes if region.x in node.inputs)
    return not others and parent(first.outputs[0]) is region.x


def _passes_a_gradient(region: Region) -> bool:
    """Otherwise the chain would send zeros back through all layers before it, which JAX leaves out."""
    reached = {region.x}
    for node in region.nodes:
        if node.op != "stop_gradient" and not reached.isdisjoint(node.inputs):
            reached.update(value for value in node.outputs if value.dtype in FLOAT_TYPES)
    return region.y in reached


@functools.partial(jax.jit, static_argnums=(0, 1))  # Many layers have the same.
def _stacked(shape: Shape, dtype: np.dtype, *operands: Array) -> Array:
    zeros = jnp.zeros(shape, dtype)
    rows = (as_row(operand, dtype) + zeros for operand in operands)
    return stack_rows([row.reshape(shape) for row in rows])


def as_rows(operands: Sequence[Value], y: Value) -> Value:
    """The operands of the activation that gives y, as a pass takes them."""
    samples, *_, channels = y.shape
    shape = (samples, channels) if any(value.shape[:1] > (1,) for value in operands) else (channels,)
    rows = Value((len(operands), *shape), accumulator_type(y.dtype))
    return define(rows, "rows", operands, functools.partial(_stacked, shape, rows.dtype), y.node.origin)


class OwnActivations:
    def __init__(self, graph: Graph) -> None:
        self._regions = Regions(graph, _LONGEST, _is_operand)

    def ending_in(self, y: Value) -> tuple[Region, Activation] | None:
        """The longest one. A scale or a shift for each channel, at either end, is left to a norm."""
        if parent(y) and any(numbers.scalar(value) is None for value in coefficients_of([y.node])):
            return None
        for region in reversed(list(self._regions.ending_in(y))):
            fits = region.is_activation and len(region.operands) <= _MOST_OPERANDS
            if fits and _passes_a_gradient(region) and not _starts_affine(region):
                try:
                    program = make_program(region.read(), len(region.operands), accumulator_type(y.dtype))
                except Unreadable:
                    continue
                return region, Activation(OWN, program=program)
        return None
