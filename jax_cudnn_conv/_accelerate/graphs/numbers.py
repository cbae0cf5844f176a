"""Works out small parts of a graph in NumPy: tables of indices, scalars, and functions of one number."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._base import jax_internals
from ..nested import closed
from .graph import Node, Value, in_order
from .reading import read

_LARGEST_TABLE = 2**16


class _Unknown(Exception):
    """The value depends on the program's inputs, or on a primitive that is not listed here."""


def _same(x: Any) -> Any:
    return x


def _divide(a: Any, b: Any) -> Any:
    return a / b if jnp.issubdtype(a.dtype, jnp.floating) else np.trunc(a / b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["convert_element_type", "copy", "pvary", "reshard", "stop_gradient"], _same),
    **{
        name: getattr(np, name)
        for name in ("abs", "add", "exp", "expm1", "floor", "sign", "sqrt", "square", "tanh")
    },
    "add_any": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": _divide,
    "eq": np.equal,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "one_minus_square": lambda x: 1 - x * x,
    "pow": np.power,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
}
_OTHERS = {"constant", "iota", "integer_pow", "broadcast_in_dim", "reshape", "custom_jvp_call"}


def _rearranged(node: Node, x: np.ndarray) -> np.ndarray:
    """An array of equal values stays one number, so it fits any shape."""
    (result,) = node.outputs
    if x.size == 1:
        return x.reshape(())
    if x.shape != node.inputs[0].shape or result.size > _LARGEST_TABLE or node.params.get("dimensions"):
        raise _Unknown
    if node.op == "reshape":
        return x.reshape(result.shape)
    new_axes = set(range(len(result.shape))) - set(node.params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), result.shape)


def _apply(node: Node, operands: list[np.ndarray], rounds: bool) -> Any:
    result, params = node.outputs[0], node.params
    if node.op in ("constant", "iota"):
        if result.size > _LARGEST_TABLE or not isinstance(result.dtype, np.dtype):
            raise _Unknown
        return params["array"] if node.op == "constant" else np.indices(result.shape)[params["dimension"]]
    if node.op == "integer_pow":
        return operands[0] ** float(params["y"])
    if node.op == "custom_jvp_call":
        if jax_internals.is_gaussian(params["call_jaxpr"]):
            return np.exp(-np.square(operands[0]))
        body, _ = read(closed(params["call_jaxpr"]))
        return _compute(body.end.inputs[0], dict(zip(body.inputs, operands)), rounds)
    return _FUNCTIONS[node.op](*operands) if node.op in _FUNCTIONS else _rearranged(node, *operands)


def _compute(target: Value, known: Mapping[Value, np.ndarray], rounds: bool) -> np.ndarray:
    def needs(node: Node) -> list[Node]:
        if len(node.outputs) != 1 or not (node.op in _FUNCTIONS or node.op in _OTHERS):
            raise _Unknown
        return [value.node for value in node.inputs if value not in known]

    arrays = dict(known)
    for node in in_order([] if target in known else [target.node], needs):
        (result,) = node.outputs
        array = np.asarray(_apply(node, [arrays[value] for value in node.inputs], rounds))
        is_exact = not rounds and jnp.issubdtype(result.dtype, jnp.floating)
        arrays[result] = array.astype(np.float64 if is_exact else result.dtype)
    return arrays[target]


def compute(target: Value, known: Mapping[Value, np.ndarray], rounds: bool) -> np.ndarray | None:
    """None if that cannot be done. Unless it `rounds`, all floats are float64."""
    try:
        with np.errstate(all="ignore"):
            return _compute(target, known, rounds)
    except _Unknown:
        return None


constant = functools.partial(compute, known={}, rounds=True)


def scalar(value: Value) -> float | None:
    """The number that fills a constant."""
    array = constant(value)
    return (
        float(array.reshape(()))
        if array is not None and array.size == 1 and array.dtype.kind != "c"
        else None
    )
