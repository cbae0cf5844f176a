"""The vmap rule: all members of a vmap run as one larger pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from .._passes.base import Axes, Pass, RunPass


def _merged(stack: Array, axis: int) -> Array:
    """The members inside the batch. The batch stays major, and so stays sharded."""
    return lax.collapse(jnp.moveaxis(stack, 0, axis + 1), axis, axis + 2)


def run_as_one(
    run: RunPass, pass_: Pass, operands: Sequence[Array], dims: Sequence[Any]
) -> tuple[list[Array], list[int]]:
    """The members become more samples if they share all that samples share, and more channels if not."""
    size = next(operand.shape[dim] for operand, dim in zip(operands, dims) if dim is not None)
    axes_of = pass_.operands().values()
    stacks = [batching.bdim_at_front(operand, dim, size) for operand, dim in zip(operands, dims)]
    results = pass_.results(*(jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype) for stack in stacks))
    if size == 0:
        return [jnp.zeros_like(stacks[0], r.dtype, (0, *r.shape)) for r in results], [0] * len(results)

    batches = [result.axes.batch for result in results if result.axes.batch is not None]
    shares = all(dim is None for axes, dim in zip(axes_of, dims) if axes.batch is None)
    if shares and len(batches) == len(results):
        merged = (
            operand if axes.batch is None else _merged(stack, axes.batch)
            for operand, stack, axes in zip(operands, stacks, axes_of)
        )
        outs = [
            out.reshape(*result.shape[: axis + 1], size, *result.shape[axis + 1 :])
            for result, axis, out in zip(results, batches, run(pass_, *merged))
        ]
        return outs, [axis + 1 for axis in batches]

    channels = stacks[0].shape[-1]
    stacks = [
        jnp.broadcast_to(stack, (*stack.shape[:-1], channels)) if axes is Axes.MASK else stack
        for stack, axes in zip(stacks, axes_of)
    ]
    outs = run(pass_.side_by_side(size), *(lax.collapse(jnp.moveaxis(stack, 0, -2), -2) for stack in stacks))
    outs = [out.reshape(*r.shape[:-1], size, r.shape[-1]) for r, out in zip(results, outs)]
    return outs, [out.ndim - 2 for out in outs]
