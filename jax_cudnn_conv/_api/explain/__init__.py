"""What would run for each operation of a function, and what was fused."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ..._fusion import labels
from ..._passes.base import Pass
from ..._primitive.primitive import pass_p, passes_of_a_device
from ..._tuning import dispatch
from . import totals
from .advice import next_step
from .report import Explanation, Row
from .tracing import trace_without_effect
from .traffic import steps_of


def _row(pass_: Pass, operands: Sequence[Any], scope: str) -> Row:
    decision = dispatch.decide(pass_, dispatch.planned_platform(pass_.options), *operands)
    result = pass_.results(*operands)[0]
    shapes = (
        f"{operands[0].dtype} {' '.join(str(operand.shape) for operand in operands[:2])} -> {result.shape}"
    )
    layer = labels.layer_of(scope)
    return Row(pass_.name, shapes, decision.route, decision.plan, decision.workspace, decision.reason, layer)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says what `fn(*args, **kwargs)` would run on the default device. Print it, or read its attributes.

    It opens with what was fused, what was left to XLA and what to change next. Then come XLA's work in each
    layer, with an estimate of its share of the memory traffic, and a row for each pass. A problem that
    compiling `fn` would tune is tuned now.

    Args:
        fn: a function or a model. It is traced and not run, and no model's state changes.
        *args: its arguments. `jax.ShapeDtypeStruct`s can stand for arrays.
        **kwargs: likewise.
    """
    steps = steps_of(trace_without_effect(fn, args, kwargs))
    rows = tuple(
        _row(pass_, operands, step.scope)
        for step in steps
        if step.equation.primitive is pass_p
        for pass_, operands in passes_of_a_device(
            step.equation.params["pass_"], *(v.aval for v in step.equation.invars)
        )
    )
    explanation = Explanation(
        rows,
        fused=totals.fused(steps),
        left=totals.left(steps),
        types=totals.types(steps),
        rerouted=totals.rerouted(steps),
        leftovers=totals.leftovers(steps),
    )
    return dataclasses.replace(explanation, advice=next_step(explanation, steps))
