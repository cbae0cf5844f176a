"""Finds the parts of a graph that are an elementwise function of one array, and reads them as terms."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._base import jax_internals
from ..._passes.base import FLOAT_TYPES, accumulator_type
from ..._passes.scalar import terms
from ..._passes.scalar.evaluation import evaluate
from ..._passes.scalar.reading import Reader, Unreadable
from . import numbers
from .graph import Graph, Node, Value, define, in_order
from .reading import is_elementwise

# Without one of these, a region is likelier a part of a norm than an activation.
_BENDING = frozenset(
    "abs activation clamp cos custom erf erfc exp expm1 log1p logistic max min select_n sin tanh".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Region:
    x: Value
    y: Value
    nodes: list[Node]  # In order. Nothing outside uses their results, but for y.
    operands: list[Value]  # What else they use, but for numbers.

    @property
    def is_activation(self) -> bool:
        return self.x.dtype == self.y.dtype and any(node.op in _BENDING for node in self.nodes)

    @property
    def widest_type(self) -> np.dtype:
        types = (node.outputs[0].dtype for node in self.nodes if node.outputs[0].dtype in FLOAT_TYPES)
        return max(types, key=lambda dtype: dtype.itemsize)

    def read(self) -> terms.Term:
        """Its inputs are x and the operands. Raises `Unreadable`."""
        reader, arguments = Reader.of(self.x.dtype), [self.x, *self.operands]
        known = dict(zip(arguments, terms.inputs(len(arguments))))
        for node in self.nodes:
            known[node.outputs[0]] = term_of_node(node, known, reader)
        return known[self.y]


def passes_a_gradient(x: Value, y: Value, nodes: list[Node]) -> bool:
    """Whether y follows from x, with a gradient, through elementwise ones of these nodes alone."""
    reached = {x}
    for node in nodes:
        if is_elementwise(node) and node.op != "stop_gradient" and not reached.isdisjoint(node.inputs):
            reached.update(value for value in node.outputs if value.dtype in FLOAT_TYPES)
    return y in reached


def term_of_node(node: Node, known: dict[Value, terms.Term], reader: Reader) -> terms.Term:
    """Of an elementwise one, whose operands are known or numbers."""
    operands = [known.get(value) or _term_of_number(value) for value in node.inputs]
    if "term" in node.params:
        return terms.substitute(node.params["term"], operands)
    return reader.step(node.op, node.params, operands, [v.dtype for v in (*node.inputs, *node.outputs)])


def _term_of_number(value: Value) -> terms.Term:
    return terms.constant(numbers.scalar(value))  # type: ignore[arg-type]


class Regions:
    def __init__(
        self, graph: Graph, longest: int, is_operand: Callable[[Value], bool] = lambda _: False
    ) -> None:
        self._users, self._longest, self._is_operand = graph.users(), longest, is_operand
        self._numbers: set[Value] = set()
        # For each value, those of which it is a function alone. The nearest comes last.
        self._arguments: dict[Value, list[Value]] = {}
        for node in graph.nodes():
            if is_elementwise(node) and len(node.outputs[0].shape) > 2:
                self._add(node)

    def _add(self, node: Node) -> None:
        (y,) = node.outputs
        self._numbers.update(value for value in node.inputs if numbers.scalar(value) is not None)
        varying = self._varying(node)
        if varying and all(x.shape == y.shape for x in varying):
            first, *others = ([*self._arguments.get(x, []), x] for x in varying)
            self._arguments[y] = [x for x in first if all(x in other for other in others)][-self._longest :]

    def _varying(self, node: Node) -> list[Value]:
        return [value for value in node.inputs if value not in self._numbers and not self._is_operand(value)]

    def ends(self) -> list[Value]:
        """The values in which a region may end, the last first."""
        return [y for y in reversed(self._arguments) if y.dtype in FLOAT_TYPES and not y.is_weakly_typed]

    def ending_in(self, y: Value) -> Iterator[Region]:
        """Each is the one before, and what leads up to that."""
        for x in reversed(self._arguments.get(y, [])):
            nodes = in_order([y.node], lambda node: [v.node for v in self._varying(node) if v is not x])  # noqa: B023
            inside = set(nodes)
            if len(nodes) > self._longest or not all(self._users[n.outputs[0]] <= inside for n in nodes[:-1]):
                return
            others = (value for node in nodes for value in node.inputs if value not in self._numbers)
            yield Region(x, y, nodes, list(dict.fromkeys(filter(self._is_operand, others))))


def read_custom_functions(graph: Graph) -> None:
    """A `custom_jvp` function that a term can say, rule and all, becomes an elementwise node, "custom"."""
    for node in graph.nodes():
        body = jax_internals.custom_jvp_body(node.params)
        if not body or node.has_effects or len(node.outputs) != 1 or node.outputs[0].dtype not in FLOAT_TYPES:
            continue
        (y,), avals = node.outputs, [value.aval for value in (*node.inputs, *node.outputs)]
        arguments = zip(node.inputs, terms.inputs(len(node.inputs)))
        operands = [term if numbers.scalar(x) is None else _term_of_number(x) for x, term in arguments]
        try:
            term = Reader.of(y.dtype).custom(body, lambda *arrays: node.apply(*arrays)[0], operands, avals)  # noqa: B023
        except Unreadable:
            continue
        call = functools.partial(_call, node.apply, avals, term)
        define(y, "custom", node.inputs, call, node.origin, term=term)


def _call(as_written: Callable[..., Any], avals: list[Any], term: terms.Term, *arrays: Array) -> Array:
    """The model's own call takes only the shapes that it was traced for."""
    if list(map(jax.typeof, arrays)) == avals[:-1]:
        return as_written(*arrays)[0]
    dtype = avals[-1].dtype
    return evaluate(term, *(jnp.asarray(v, accumulator_type(dtype)) for v in arrays)).astype(dtype)
