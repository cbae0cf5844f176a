"""Decides which float32 values are stored in the half type: those between one product and another.

So nothing is rounded on its way to a loss alone, and no sum with an array that no product leads to.
"""

import math
from typing import NamedTuple

import numpy as np
from jax.extend.core import primitives

from ..graphs import numbers, reading
from ..graphs.broadcasts import Broadcasts
from ..graphs.graph import Graph, Node, Value, in_order
from ..graphs.regions import read_custom_functions
from ..nested import closed, holds
from . import products

# These round nothing, so they give the same in either type.
_SELECTING = frozenset(
    """copy dynamic_slice name reduce_max reduce_min reshape reshard rev sharding_constraint slice split
    squeeze stack stop_gradient transpose unstack""".split()  # noqa: SIM905
)
_RESIZING = {"border", "concatenate", "pad", "reduce_window_max", "repeat", "resize"}
_FOLLOWED = _SELECTING | _RESIZING | {"broadcast_in_dim", "gather", "reduce_sum", "reduce_window_sum", "tile"}
# Their results, such as probabilities near 1, may need every digit. So may statistics.
_DELICATE = {"cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "sigmoid", "sin", "tanh"}
_MOST_SUMMED_TAPS = 16


class _Descent(NamedTuple):
    source: Value  # The product, or the sum of several, from which a value comes.
    is_delicate: bool = False


def is_cast(node: Node) -> bool:
    return node.eqn is not None and products.is_cast(node.eqn)


def is_widening(node: Node) -> bool:
    return is_cast(node) and node.outputs[0].dtype == np.float32


def is_checkpoint_with_products(node: Node) -> bool:
    is_checkpoint = node.eqn is not None and node.eqn.primitive is primitives.remat_p
    return is_checkpoint and holds(node.params["jaxpr"], products.is_cast)


def _selects(node: Node) -> bool:
    only_adds_axes = node.op == "broadcast_in_dim" and node.inputs[0].size == node.outputs[0].size
    return only_adds_axes or node.op in _SELECTING


def _is_small_sum_pool(node: Node) -> bool:
    return node.op == "reduce_window_sum" and math.prod(node.params["window_dimensions"]) <= _MOST_SUMMED_TAPS


def interpolates(node: Node) -> bool:
    """Whether it is a product with weights that are worked out from indices, as in `jax.image.resize`."""
    weights = [value.node for value in node.inputs if value.is_constant]
    if node.op != "dot_general" or not weights:
        return False
    steps = in_order(weights)
    has_table = any(step.op == "constant" and step.outputs[0].size > 1 for step in steps)
    return not has_table and _DELICATE.isdisjoint(step.op for step in steps)


class Descents:
    """The float32 values that come from products' results, with no other large array mixed in."""

    def __init__(self, graph: Graph, inputs: tuple[Value, ...] = ()) -> None:
        self._broadcasts = Broadcasts(graph)
        self._of = {value: _Descent(value) for value in inputs}
        for node in graph.nodes():
            if is_widening(node):
                self._of[node.outputs[0]] = _Descent(node.outputs[0])
            elif is_checkpoint_with_products(node):
                self._through_checkpoint(node)
            elif descent := self._inherited(node):
                self._of |= {value: descent for value in node.outputs if value.dtype == np.float32}

    def may_round(self, value: Value) -> bool:
        return value in self._of and not self._of[value].is_delicate

    def __contains__(self, value: Value) -> bool:
        return value in self._of

    def large_operands(self, node: Node) -> list[Value]:
        floats = [value for value in node.inputs if value.dtype == np.float32 and not value.is_constant]
        if not reading.is_elementwise(node):
            return floats
        return [value for value in floats if self._broadcasts.undone(value).size == node.outputs[0].size]

    def is_residual_sum(self, node: Node) -> bool:
        terms = [value for value in self.large_operands(node) if self.may_round(value)]
        return node.op == "add" and len({self._of[term].source for term in terms}) == 2

    def _inherited(self, node: Node) -> _Descent | None:
        is_known = reading.is_elementwise(node) or node.op in _FOLLOWED
        operands = self.large_operands(node)
        if not any(value in self for value in node.inputs) or not all(value in self for value in operands):
            return None
        if not (is_known or interpolates(node)):
            return None
        sources = {self._of[value].source for value in operands if self.may_round(value)}
        name = node.params["activation"].name if node.op == "activation" else node.op
        is_delicate = name in _DELICATE or name == "reduce_sum" or not sources
        return _Descent(sources.pop() if len(sources) == 1 else node.outputs[0], is_delicate)

    def _through_checkpoint(self, node: Node) -> None:
        inner, _ = reading.read(closed(node.params["jaxpr"]))
        read_custom_functions(inner)
        pairs = zip(inner.inputs, node.inputs, strict=True)
        inside = Descents(inner, tuple(own for own, outer in pairs if self.may_round(outer)))
        for own, outer in zip(inner.end.inputs, node.outputs, strict=True):
            if inside.may_round(own):
                self._of[outer] = _Descent(outer)


class Storage:
    """The `stored` values, and the nodes that run `in_half`. Any other computes in float32."""

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        self._descents, self._dtype = Descents(graph), dtype
        self.stored: set[Value] = set()
        self.in_half: set[Node] = set()
        leading: set[Value] = set()  # To a product.
        for node in reversed(graph.nodes()):
            is_product = (is_cast(node) and not is_widening(node)) or is_checkpoint_with_products(node)
            if is_product:
                self._store(node.inputs)
                self._store([value for value in node.outputs if value in leading])
            elif leading.isdisjoint(node.outputs):
                continue
            elif self._descents.may_round(node.outputs[0]) and self._runs_in_half(node):
                self.in_half.add(node)
                self._store([*node.outputs, *self._descents.large_operands(node)])
            leading.update(node.inputs)

    def _store(self, values: list[Value]) -> None:
        self.stored.update(filter(self._descents.may_round, values))

    def _runs_in_half(self, node: Node) -> bool:
        """Each is one operation, so it still computes in float32. The matchers know them in this form."""
        if node.op in ("activation", *_RESIZING) or _is_small_sum_pool(node) or interpolates(node):
            return True
        if self._descents.is_residual_sum(node) or self._adds_a_bias(node):
            return True
        is_stored = not self.stored.isdisjoint(node.outputs)
        return is_stored and (_selects(node) or self._is_gate(node) or self._ends_an_average(node))

    def _adds_a_bias(self, node: Node) -> bool:
        large = self._descents.large_operands(node)
        return node.op == "add" and len(large) == 1 and is_widening(large[0].node)

    def _is_gate(self, node: Node) -> bool:
        large = self._descents.large_operands(node)
        return node.op == "mul" and len(large) == 1 and all(value in self._descents for value in node.inputs)

    def _ends_an_average(self, node: Node) -> bool:
        if node.op != "div" or not _is_small_sum_pool(node.inputs[0].node):
            return False
        divisor = numbers.scalar(node.inputs[1])
        return divisor is not None and float(self._dtype.type(divisor)) == divisor
