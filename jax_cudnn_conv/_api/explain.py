"""What would run for each operation of a function."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from .._primitive.primitive import pass_p
from .._tuning import dispatch


@dataclasses.dataclass(frozen=True)
class Row:
    operation: str
    shapes: str
    route: str
    engine: str
    workspace: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return "The function has no operations of jax_cudnn_conv."
        header = [field.name for field in dataclasses.fields(Row)]
        table = [header, *([str(cell) for cell in dataclasses.astuple(row)] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def _passes(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is pass_p:
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _passes(inner)


def _shard(variable: Any) -> jax.ShapeDtypeStruct:
    aval = variable.aval
    shape = aval.sharding.shard_shape(aval.shape) if aval.sharding.mesh.explicit_axes else aval.shape
    return jax.ShapeDtypeStruct(shape, aval.dtype)


def _row(equation: core.JaxprEqn) -> Row:
    pass_, operands = equation.params["pass_"], [_shard(variable) for variable in equation.invars]
    decision = dispatch.decide(pass_, dispatch.default_platform(), *operands)
    result = pass_.results(*operands)[0]
    shapes = (
        f"{operands[0].dtype} {' '.join(str(operand.shape) for operand in operands[:2])} -> {result.shape}"
    )
    return Row(pass_.name, shapes, decision.route, decision.plan, decision.workspace, decision.reason)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """A row for each pass of `fn(*args, **kwargs)` on the default device. Print it, or read its `rows`.

    `fn` is traced and not run, so `jax.ShapeDtypeStruct`s can stand for arrays. A problem that compiling
    `fn` would tune is tuned now.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")}

    def call(arrays: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Explanation(tuple(_row(equation) for equation in _passes(jaxpr)))
