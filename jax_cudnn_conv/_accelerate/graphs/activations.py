"""Finds activations by what they compute, however they are spelled.

A function of one number is known by its values and slopes. They are compared on a grid, at the kinks, and
around every constant that the function mentions.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._passes.activations import DEFAULT_ALPHA, NAMES, Activation
from ..._passes.base import FLOAT_TYPES
from . import numbers
from .graph import Graph, Node, Value, define, evaluate, nodes_between
from .reading import is_elementwise, read

_LONGEST = 32  # Nodes in one activation.
_BENDING = {"custom_jvp_call", "abs", "clamp", "erf", "erfc", "exp", "logistic", "max", "select_n", "tanh"}
_GRID = np.concatenate([np.arange(0, 10, 1 / 8), np.logspace(-6, 6, 25)])


def _traced_with_slope(function: Callable[[Array], Array], aval: Any) -> Graph:
    return read(jax.make_jaxpr(lambda x, dx: jax.jvp(function, (x,), (dx,)))(aval, aval))[0]


@functools.lru_cache(maxsize=256)
def _reference(activation: Activation, dtype: np.dtype) -> Graph:
    return _traced_with_slope(activation, jax.ShapeDtypeStruct((), dtype))


def _values_and_slopes(function: Graph, points: np.ndarray) -> np.ndarray | None:
    known = dict(zip(function.inputs[-2:], (points, np.ones_like(points))))
    rows: list[Any] = [numbers.compute(result, known, rounds=False) for result in function.end.inputs]
    return None if any(row is None for row in rows) else np.stack(np.broadcast_arrays(*rows, points)[:2])


def _mentioned(graph: Graph) -> list[float]:
    constants = (numbers.scalar(node.outputs[0]) for node in graph.nodes() if node.op == "constant")
    return [number for number in constants if number is not None and np.isfinite(number)]


def _keeps_precision(graph: Graph, dtype: np.dtype) -> bool:
    casts = (node.outputs[0].dtype for node in graph.nodes() if node.op == "convert_element_type")
    return all(to == dtype or (to in FLOAT_TYPES and to.itemsize > dtype.itemsize) for to in casts)


def _identify(x: Value, y: Value) -> Activation | None:
    function = _traced_with_slope(lambda array: evaluate([y], {x: array})[0], x.aval)
    near = np.outer(_mentioned(function), [1, 1 - 2**-12, 1 + 2**-12, 2]).ravel()
    points = np.concatenate([[-1, -1e3], _GRID, -_GRID, near, -near, [np.nan]])
    found = _values_and_slopes(function, points)
    if found is None or not np.isnan(found[0, -1]) or not _keeps_precision(function, x.dtype):
        return None
    alphas = {"leaky_relu": -found[0, 0], "elu": -found[0, 1]}
    errors = {}
    for name in NAMES[1:]:
        activation = Activation(name, float(alphas[name]) if name in DEFAULT_ALPHA else 0.0)
        if name in DEFAULT_ALPHA and not 0 < activation.alpha < np.inf:
            continue
        if (expected := _values_and_slopes(_reference(activation, x.dtype), points[:-1])) is None:
            continue  # This JAX writes it with a primitive that is new to us.
        sizes = np.abs(expected) + np.stack([np.minimum(np.abs(points[:-1]), 1), np.ones(len(points) - 1)])
        errors[activation] = np.nan_to_num(
            np.abs(found[:, :-1] - expected) / (sizes + 1e-300), nan=np.inf
        ).max()
    best = min(errors, key=errors.__getitem__)
    # Only the rounding of the constants may differ.
    return best if errors[best] <= 2 * max(float(jnp.finfo(x.dtype).eps), 2**-23) else None


def _is_pointwise(node: Node) -> bool:
    if node.op == "custom_jvp_call":
        return len(node.outputs) == 1 and not node.has_effects
    return is_elementwise(node) and node.op not in ("activation", "pvary")


def _arguments(graph: Graph) -> dict[Value, list[Value]]:
    """For each value, those of which it is a function alone, element by element. The nearest comes last."""
    arguments: dict[Value, list[Value]] = {}
    for node in filter(_is_pointwise, graph.nodes()):
        (y,) = node.outputs
        if len(y.shape) < 3:
            continue
        variables = [x for x in node.inputs if x in arguments or numbers.scalar(x) is None]
        if variables and all(x.shape == y.shape for x in variables):
            first, *others = ([*arguments.get(x, []), x] for x in variables)
            arguments[y] = [x for x in first if all(x in other for other in others)][-_LONGEST:]
    return arguments


def find_activations(graph: Graph) -> None:
    """Gives each one node, whose op is "activation"."""
    arguments, users = _arguments(graph), graph.users()
    inside: set[Node] = set()
    for y in reversed(arguments):
        if y.node in inside or y.dtype not in FLOAT_TYPES:
            continue
        for x in (x for x in arguments[y] if x.dtype == y.dtype):
            nodes = nodes_between([x], [y])
            computed = [node for node in nodes[:-1] if node.outputs[0] in arguments]
            is_private = all(users[node.outputs[0]] <= {*nodes} for node in computed)
            if is_private and any(node.op in _BENDING for node in nodes) and (activation := _identify(x, y)):
                widest = max(
                    (v.dtype for node in nodes for v in node.outputs if v.dtype in FLOAT_TYPES),
                    key=lambda dtype: dtype.itemsize,
                )
                function = functools.partial(_activate, activation, widest)
                define(y, "activation", [x], function, y.node.origin, activation=activation)
                inside.update(nodes)
                break


def _activate(activation: Activation, dtype: np.dtype, x: Array) -> Array:
    function = activation if activation.never_falls else functools.partial(_keeping_only_x, activation)
    return function(x.astype(dtype)).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _keeping_only_x(activation: Activation, x: Array) -> Array:
    """XLA would store GELU's tanh or SiLU's sigmoid for the gradient. They are quicker to compute again."""
    return activation(x)


@_keeping_only_x.defjvp
def _keeping_only_x_jvp(activation: Activation, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,) = primals
    one = lax.optimization_barrier(np.ones((), x.dtype))  # XLA cannot tell that the product is x.
    return _keeping_only_x(activation, x), jax.jvp(activation, (x * one,), tangents)[1]
