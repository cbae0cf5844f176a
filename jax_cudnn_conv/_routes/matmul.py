"""A 1x1 convolution as XLA's matrix product."""

import functools

import jax.numpy as jnp
from jax import Array

from .._core.errors import UnsupportedError
from .._core.passes import accumulator_type
from .problem import Problem
from .route import Route

_PRODUCTS = {"fprop": "pi,io->po", "dgrad": "po,io->pi", "wgrad": "pi,po->io"}


def applies(problem: Problem) -> bool:
    return problem.geometry.is_pointwise and max(problem.geometry.strides) == 1


def route(problem: Problem) -> Route:
    if not applies(problem):
        raise UnsupportedError("only a 1x1 convolution is a matrix product")
    result, step = problem.results[0], problem.step
    wanted = accumulator_type(result.dtype) if step.epilogue else result.dtype
    product = functools.partial(
        jnp.einsum, _PRODUCTS[problem.op], precision=step.precision, preferred_element_type=wanted
    )

    def run(a: Array, b: Array, *addends: Array) -> list[Array]:
        out = product(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])).reshape(result.shape)
        return [step.epilogue.pointwise(out, addends, result.dtype)]

    return Route("matmul", run)
