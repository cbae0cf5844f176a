"""Examples of random sizes, for the sweep."""

import random

import jax.numpy as jnp
import numpy as np

from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from support.passes.base import Example
from support.passes.convolutions import (
    dense_example,
    gram_example,
    mending_example,
    prologue_examples,
    summing_example,
)
from support.passes.depthwise import depthwise_examples, depthwise_with_prologue
from support.passes.norms import norm_examples
from support.passes.pools import pool_examples, resamplings
from support.planning import make_problem


def _random_convolutions(rng, activation):
    size = tuple(rng.randint(5, 30 if rank < 3 else 11) for rank in [rng.randint(1, 3)] for _ in range(rank))
    groups = rng.choice([1, 1, 2, rng.randint(3, 70)])
    window = {
        "kernel": rng.choice([1, 2, 3, 3, 5]),
        "stride": rng.choice([1, 1, 2, 3]),
        "dilation": rng.choice([1, 1, 1, 2]),
        "padding": (rng.randint(2, 3), rng.randint(2, 4)),
        "channels": (groups, groups)
        if groups > 2
        else tuple(8 * groups**2 * rng.randint(1, 6) for _ in "xy"),
        "dtype": rng.choice(["bfloat16", "float16", "float32", "float32"]),
    }
    epilogue = Epilogue(
        bias=True, residual=rng.random() < 0.5, activation=activation, moments=rng.random() < 0.5
    )
    for op in ("wgrad", "dgrad", "fprop"):
        problem = make_problem(
            op, size, **window, groups=groups, epilogue=None if op == "wgrad" else epilogue
        )
        yield Example(problem.pass_, problem.operands)
    yield mending_example(problem.bare().pass_, problem.operands[:2])
    fields = {"prologue_activation": activation, "normalises": rng.random() < 0.5, "per_sample": False}
    yield from prologue_examples((problem.pass_, problem.operands), **fields)


def random_examples(rounds):
    """Of every family, though no kernel may take some of them."""
    rng = random.Random(0)
    for _ in range(rounds):
        activation = rng.choice([Activation(), Activation("relu")])
        shape = (
            rng.randint(1, 5),
            rng.randint(3, 40),
            rng.randint(3, 40),
            rng.choice([1, 2, 8]) * rng.randint(1, 40),
        )
        dtype = rng.choice([jnp.bfloat16, np.float32])
        yield from norm_examples(shape, dtype, rng.random() < 0.5, activation)
        yield from pool_examples(shape, dtype, rng.random() < 0.5, activation)
        yield from resamplings(shape, dtype)
        yield from depthwise_examples(shape, dtype, rng.randint(1, 2), activation)
        yield from depthwise_with_prologue(
            shape, jnp.bfloat16, 3, rng.randint(1, 2), activation, rng.random() < 0.5
        )
        yield from _random_convolutions(rng, activation)
        channels = 8 * rng.randint(1, 40), 8 * rng.randint(1, 40)
        yield dense_example(
            "fprop", shape[1:3], 1, (0, 0), channels, Epilogue(bias=True, residual=rng.random() < 0.5)
        )
        yield summing_example(shape[1:3], channels, "relu", residual=rng.random() < 0.5)
        yield gram_example(shape[1] * shape[2], *channels)
        fixed_norm = Epilogue(scale=True, bias=True, wide_bias=True, residual=rng.random() < 0.5)
        for ins, kernel in (rng.randint(2, 3), rng.randint(2, 7)), (channels[0], 1):
            window = {"channels": (ins, 8 * rng.randint(1, 8)), "padding": (kernel // 2,) * 2, "dtype": dtype}
            problem = make_problem("fprop", shape[1:3], kernel, **window, epilogue=fixed_norm)
            yield Example(problem.pass_, problem.operands)
