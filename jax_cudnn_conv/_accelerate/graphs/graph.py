"""Values, the nodes that make them, and how to run them.

A rewrite gives a value a new node. Whatever no result needs any longer then drops out of the graph.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..._passes.geometry import Shape


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    shape: Shape
    dtype: Any
    aval: Any = None  # JAX's full type, for a value that the program itself had.
    is_image: bool = False  # It is (N, *space, C), with several pixels.
    is_constant: bool = False  # It needs none of the program's inputs.
    node: "Node" = dataclasses.field(init=False)

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_weakly_typed(self) -> bool:
        return getattr(self.aval, "weak_type", False)

    @property
    def operand(self) -> "Value":
        return self.node.inputs[0]

    def alike(self) -> "Value":
        """A new value of this type, which has no node yet."""
        return Value(self.shape, self.dtype, is_image=self.is_image)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where in the program a node comes from."""

    position: int = -1
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    layer: Any = None  # The model's names around it, which are equal within one layer.


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    op: str  # A primitive's name, or one of our own.
    inputs: list[Value]
    outputs: list[Value]
    apply: Callable[..., Sequence[Any]]
    origin: Origin = dataclasses.field(default_factory=Origin)
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_effects: bool = False
    follows: "Node | None" = None  # The last node with effects before this one.
    eqn: Any = None  # For a node that the program itself had.
    refusal: str = ""  # Why a rewrite has left it to XLA, for `explain`.
    makes_a_kernel: bool = False  # Only convolutions' kernels need it.

    def __post_init__(self) -> None:
        is_constant = self.op != "input" and all(value.is_constant for value in self.inputs)
        for output in self.outputs:
            output.node, output.is_constant = self, is_constant


Users = dict[Value, set[Node]]


def refuse(nodes: Iterable[Node], reason: str) -> None:
    """The first reason stands, which is that of the longest match."""
    for node in nodes:
        node.refusal = node.refusal or reason


def define(
    value: Value,
    op: str,
    inputs: Sequence[Value],
    function: Callable[..., Any],
    origin: Origin,
    **params: Any,
) -> Value:
    """Makes `value` the result of `function`, whatever it was before."""
    Node(op, list(inputs), [value], lambda *arrays: [function(*arrays)], origin, params)
    return value


def _needs(node: Node) -> list[Node]:
    producers = [value.node for value in node.inputs]
    return [node.follows, *producers] if node.follows else producers


def in_order(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]] = _needs) -> list[Node]:
    """The roots and all that they need, each after what it needs. Networks are too deep for recursion."""
    ordered, seen = [], set()
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        if (needed := next(pending, None)) is None:
            stack.pop()
            if node:
                ordered.append(node)
        elif needed not in seen:
            seen.add(needed)
            stack.append((needed, iter(needs(needed))))
    return ordered


def nodes_between(known: Iterable[Value], targets: Iterable[Value]) -> list[Node]:
    given = set(known)

    def producers(values: Iterable[Value]) -> list[Node]:
        return [value.node for value in values if value not in given]

    return in_order(producers(targets), lambda node: producers(node.inputs))


def run(nodes: Sequence[Node], known: Mapping[Value, Any], targets: Sequence[Value]) -> list[Any]:
    arrays = dict(known)
    uses = collections.Counter([*targets, *(value for node in nodes for value in node.inputs)])
    for node in nodes:
        with node.origin.scope():
            arrays.update(
                zip(node.outputs, node.apply(*(arrays[value] for value in node.inputs)), strict=True)
            )
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:  # Outside jit, this frees its memory.
                del arrays[value]
    return [arrays[value] for value in targets]


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    end: Node  # Its inputs are the results, and it follows the last effect.
    bind: Callable[..., Sequence[Any]]  # Runs an equation's primitive on its operands.

    def nodes(self) -> list[Node]:
        """Those that are needed, in the program's order as far as rewrites allow."""
        return in_order([*sorted(in_order([self.end])[:-1], key=lambda node: node.origin.position), self.end])

    def users(self) -> Users:
        users = collections.defaultdict(set)
        for node in in_order([self.end]):
            for value in node.inputs:
                users[value].add(node)
        return users

    def replace(self, replacements: Mapping[Value, Value]) -> None:
        def needs(node: Node) -> list[Node]:
            node.inputs = [replacements.get(value, value) for value in node.inputs]
            return _needs(node)

        in_order([self.end], needs)

    def __call__(self, *arrays: Any) -> list[Any]:
        nodes = [node for node in self.nodes()[:-1] if node.op != "input"]
        return run(nodes, dict(zip(self.inputs, arrays, strict=True)), self.end.inputs)
