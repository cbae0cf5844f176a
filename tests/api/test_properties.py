"""Random convolutions on every route. `PROPERTY_EXAMPLES` sets how many each shard draws.

There are 33 shards on a GPU and 12 without one, so `PROPERTY_EXAMPLES=32` draws over 1,000 problems there.
"""

import itertools
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import reference
from support.problems import Conv, poisoned
from support.reference import f64

import jax_cudnn_conv as jcc

# Shrinking would compile hundreds of programs, and the problems are small already.
SETTINGS = hypothesis.settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", "2")),
    phases=[hypothesis.Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
SHARDS = [
    pytest.param(rank, dtype, route, marks=[pytest.mark.gpu] if route else [])
    for route, rank, dtype in itertools.product(
        (None, "cudnn", "cuda"), (1, 2, 3), ("float16", "bfloat16", "float32", "float64")
    )
    if (route, dtype) != ("cuda", "float64")
]


@st.composite
def convolutions(draw, rank, dtype, implementation):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def each_dimension(*choices):
        return tuple(one_of(*choices) for _ in range(rank))

    window, dilation = each_dimension(3, 1, 2, 4, 5), each_dimension(1, 1, 2, 3)
    padding = tuple(zip(*(each_dimension(1, 0, 0, 2, 4, -1, -2) for _ in "ab")))
    padding = one_of(padding, padding, padding, "SAME", "SAME_LOWER", "VALID")
    sizes = np.array(each_dimension(4, 0, 1, 2, 7)) + 1
    if "SAME" not in padding:
        room = 0 if padding == "VALID" else np.sum(padding, axis=1)
        sizes += np.maximum(np.subtract(window, 1) * dilation - room, 0)
    groups = one_of(4, 2, 3, 8, 17) if implementation == "cuda" else one_of(1, 1, 1, 2, 3, 8)
    inputs = 1 if implementation == "cuda" else one_of(8, 1, 1, 2, 3, 5, 16)
    return Conv(
        tuple(sizes.tolist()),
        window,
        (groups * inputs, groups * one_of(1, 1, 2, 3, 8)),
        dtype,
        batch=one_of(2, 1, 3),
        strides=each_dimension(2, 1, 1, 3, 4),
        padding=padding,
        dilation=dilation,
        groups=groups,
        channels_first=one_of(False, True),
        bias=one_of(False, True),
        residual=one_of(False, False, True),
        activation=one_of(None, None, "relu", *reference.ACTIVATIONS),
        precision=one_of(None, "highest"),
        implementation=implementation,
    )


def transpose_of(conv, y):
    sizes = y.shape[2:] if conv.channels_first else y.shape[1:-1]
    return conv.but(sizes=sizes, channels=conv.channels[::-1], transposed=True, output_shape=conv.sizes)


@pytest.mark.parametrize(("rank", "dtype", "implementation"), SHARDS)
def test_routes_equal_the_reference_and_transposition_is_the_adjoint(rank, dtype, implementation):
    @hypothesis.seed(f"{rank} {dtype} {implementation}")
    @SETTINGS
    @hypothesis.given(convolutions(rank, dtype, implementation), st.booleans())
    def holds(conv, transposed):
        linear = conv.but(bias=False, residual=False, activation=None)
        pair = linear.arrays()
        y = linear.cotangent(pair)
        problem = transpose_of(conv, y) if transposed else conv
        arrays = problem.arrays()
        dy = problem.cotangent(arrays)

        def everything(arrays, dy, pair, y):
            adjoint, _ = transpose_of(linear, y).call(pair | {"x": y})
            return problem.results(arrays, dy), linear.call(pair)[0], adjoint

        try:
            with problem.types():
                results, forward, adjoint = poisoned(everything, arrays, dy, pair, y)()
        except jcc.UnsupportedError:
            if implementation != "cudnn":
                raise
            hypothesis.reject()  # Another problem is drawn instead, and too many of these fail the test.
        problem.compare(results, arrays, dy)

        expected = linear.expected(pair, y)
        sides = [(expected["y"], f64(y)), (expected["dx"], f64(pair["x"]))]
        reference.assert_close(
            np.vdot(f64(forward), f64(y)),
            np.vdot(f64(pair["x"]), f64(adjoint)),
            size=sum(np.linalg.norm(side.size * weights) for side, weights in sides),
            terms=max(side.terms for side, _ in sides),
            dtype=dtype,
            tf32=conv.tf32,
        )

    holds()
