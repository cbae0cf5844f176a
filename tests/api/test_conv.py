"""Values and gradients of `conv`, `conv_transpose` and the two backward functions."""

import functools

import jax
import pytest
from jax.test_util import check_grads
from support import reference
from support.problems import Conv, poisoned
from support.routes import forced, over_routes

import jax_cudnn_conv as jcc

Transposed = functools.partial(Conv, transposed=True)
FIRST = {"channels_first": True}

CONVOLUTIONS = {
    "1d-float16": Conv((17,), (3,), (8, 16), "float16", padding=1),
    "1d-bfloat16-first": Conv((17,), (4,), (16, 8), "bfloat16", strides=2, padding="SAME", **FIRST),
    "1d-float32": Conv((17,), (5,), (3, 5), dilation=2, padding=[(4, 0)]),
    "1d-float64-first": Conv((9,), (2,), (3, 4), "float64", strides=3, **FIRST),
    "2d-float16-first": Conv((7, 6), (3, 2), (8, 8), "float16", strides=(2, 1), padding=(1, 0), **FIRST),
    "2d-bfloat16": Conv((9, 8), (3, 3), (32, 64), "bfloat16", padding="SAME"),
    "2d-float32-first": Conv((7, 6), (2, 3), (5, 3), dilation=(3, 1), padding=2, **FIRST),
    "2d-float32-highest": Conv((9, 8), (3, 3), (32, 16), padding=1, precision="highest"),
    "2d-float64": Conv((7, 6), (3, 3), (4, 6), "float64", padding=((2, 0), (0, 1)), groups=2),
    "3d-float16": Conv((5, 4, 6), (3, 1, 2), (8, 8), "float16", strides=(1, 2, 2), padding="SAME"),
    "3d-bfloat16-first": Conv((4, 5, 6), (3, 3, 3), (16, 8), "bfloat16", padding=1, **FIRST),
    "3d-float32": Conv((6, 5, 4), (2, 2, 3), (3, 7), dilation=(2, 1, 1), padding=((0, 1), 1, (2, 1))),
    "3d-float64-first": Conv((4, 3, 5), (2, 2, 2), (2, 3), "float64", strides=2, **FIRST),
    "same-lower": Conv((8, 7), (2, 4), padding="SAME_LOWER", strides=(1, 2)),
    "valid-leaves-a-remainder": Conv((9, 10), (2, 3), strides=(2, 4), padding="VALID"),
    "negative-padding": Conv((9, 8), padding=((-2, 1), (-1, -1))),
    "negative-padding-strided": Conv((11, 8), dtype="float16", strides=2, padding=((1, -3), (-1, 2))),
    "padding-beyond-the-kernel-on-one-side": Conv((4, 3), padding=((5, 0), (0, 4))),
    "padding-beyond-the-kernel": Conv((4, 3), (2, 1), padding=((5, 3), (2, 4))),
    "kernel-beyond-the-input": Conv((2, 1), (5, 3), dtype="bfloat16", padding="SAME"),
    "stride-beyond-the-kernel": Conv((11, 9), (2, 1), dtype="float16", strides=(4, 3)),
    "stride-with-dilation": Conv((12, 11), strides=(2, 3), dilation=(3, 2), padding=2),
    "groups": Conv((7, 6), (3, 3), (16, 32), "bfloat16", groups=2, padding=1),
    "small-groups": Conv((7, 6), (3, 3), (32, 32), "float16", groups=8, strides=2, padding=1),
    "odd-groups-first": Conv((7, 6), (3, 2), (9, 6), groups=3, **FIRST),
    "one-output-per-group": Conv((9,), (3,), (12, 4), groups=4),
    "pointwise": Conv((5, 6), (1, 1), (16, 24), "bfloat16"),
    "pointwise-strided-padded": Conv((5, 6), (1, 1), (16, 8), "float16", strides=2, padding=1),
    "patches": Conv((8, 13), (4, 4), (3, 16), "bfloat16", strides=4),
    "stem": Conv((17, 16), (7, 7), (3, 16), "float16", strides=2, padding=3),
    "all-ones": Conv((1, 1), (1, 1), (1, 1), batch=1),
}

TRANSPOSED = {
    "1d-float16-first": Transposed((9,), (8,), (16, 8), "float16", strides=4, padding=2, **FIRST),
    "1d-float64": Transposed((5,), (3,), (3, 2), "float64", strides=2, padding=1, output_padding=1),
    "2d-bfloat16": Transposed((5, 4), (4, 4), (32, 16), "bfloat16", strides=2, padding=1),
    "2d-float32-first": Transposed((4, 5), (3, 2), (5, 3), strides=(3, 2), output_padding=(2, 0), **FIRST),
    "2d-float32-highest": Transposed((5, 4), (3, 3), (16, 8), strides=2, precision="highest"),
    "3d-bfloat16-first": Transposed((3, 2, 4), (2, 2, 2), (16, 8), "bfloat16", strides=2, **FIRST),
    "3d-float32": Transposed((3, 4, 2), (3, 1, 3), (4, 6), strides=(2, 1, 2), padding=(1, 0, (0, 1))),
    "stride-one": Transposed(dtype="float16", padding=1),
    "same": Transposed((4, 5), (3, 4), strides=2, padding="SAME"),
    "same-lower": Transposed((4, 5), (3, 2), strides=(2, 1), padding="SAME_LOWER"),
    "same-with-stride-beyond-the-kernel": Transposed((4, 3), (2, 1), strides=3, padding="SAME"),
    "valid": Transposed((4, 3), (3, 2), dtype="float16", strides=3, padding="VALID"),
    "negative-padding": Transposed((4, 3), strides=2, padding=((-1, 2), (0, -2))),
    "padding-beyond-the-kernel": Transposed((7, 6), (2, 3), strides=2, padding=((3, 2), (4, 0))),
    "dilation": Transposed((5, 4), dilation=(2, 3), padding=1),
    "output-padding-below-the-dilation": Transposed((5, 4), strides=(1, 2), dilation=3, output_padding=2),
    "output-shape": Transposed((4, 3), strides=3, padding=1, output_shape=(12, 8)),
    "output-shape-same": Transposed((7, 7), (4, 3), strides=2, padding="SAME", output_shape=(13, 14)),
    "groups-first": Transposed((4, 3), (3, 3), (6, 9), groups=3, strides=2, **FIRST),
    "onto-an-image": Transposed((6, 5), (4, 4), (32, 3), "bfloat16", strides=2, padding=1),
    "from-one-position": Transposed((1, 1), (4, 4), (16, 8), "float16"),
}

EPILOGUES = {
    "bias": Conv(dtype="bfloat16", bias=True),
    "residual-first": Conv(residual=True, **FIRST),
    "identity": Conv((9,), (3,), bias=True, residual=True, activation="identity"),
    "relu-alone": Conv(dtype="float16", activation="relu"),
    "relu-bias": Conv(dtype="bfloat16", padding=1, bias=True, activation="relu"),
    "relu-all": Conv(dtype="float16", padding=1, bias=True, residual=True, activation="relu"),
    "relu-float64": Conv(dtype="float64", bias=True, residual=True, activation="relu"),
    "relu-highest": Conv(bias=True, activation="relu", precision="highest"),
    "relu-odd-groups": Conv(channels=(6, 9), groups=3, bias=True, residual=True, activation="relu"),
    "relu-3d-first": Conv((4, 3, 5), (2, 2, 2), dtype="bfloat16", bias=True, activation="relu", **FIRST),
    "relu6": Conv(dtype="float16", bias=True, activation="relu6"),
    "leaky-relu": Conv(bias=True, activation="leaky_relu", precision="highest"),
    "leaky-relu-negative-slope": Conv(dtype="float16", activation="leaky_relu", alpha=-0.5),
    "elu": Conv(dtype="bfloat16", bias=True, activation="elu"),
    "elu-scaled": Conv(residual=True, activation="elu", alpha=0.5, **FIRST),
    "silu": Conv(dtype="float16", bias=True, residual=True, activation="silu"),
    "gelu": Conv(bias=True, activation="gelu", precision="highest"),
    "transposed-relu": Transposed(dtype="bfloat16", strides=2, bias=True, activation="relu"),
    "transposed-all-first": Transposed(strides=2, bias=True, residual=True, activation="gelu", **FIRST),
    "transposed-fills-its-gaps": Transposed((3, 4), (1, 2), strides=3, output_padding=2, bias=True),
}


@over_routes("conv", CONVOLUTIONS)
def test_conv(problem):
    problem.check()


@over_routes("transposed", TRANSPOSED)
def test_conv_transpose(problem):
    problem.check()


@over_routes("epilogue", EPILOGUES)
def test_bias_residual_and_activation(problem):
    problem.check()


@pytest.mark.parametrize("implementation", forced("cudnn"))
@pytest.mark.parametrize(
    "name", ["1d-bfloat16-first", "2d-float64", "2d-float32-highest", "3d-float16", "negative-padding"]
)
def test_backward_functions(name, implementation):
    problem = CONVOLUTIONS[name]
    arrays = problem.arrays()
    dy = problem.cotangent(arrays)
    settings = dict(problem.geometry, precision=problem.precision, implementation=implementation)

    def both(x, kernel, dy):
        return {
            "dx": jcc.conv_backward_data(dy, kernel, x.shape, **settings),
            "dkernel": jcc.conv_backward_filter(x, dy, kernel.shape, **settings),
        }

    with problem.types():
        results = poisoned(both, arrays["x"], arrays["kernel"], dy)()
    expected = problem.expected(arrays, dy)
    for which, result in results.items():
        value, size, terms = expected[which]
        assert result.dtype == problem.dtype
        reference.assert_close(result, value, size=size, terms=terms, tf32=problem.tf32, name=which)


@pytest.mark.parametrize("implementation", forced("cudnn"))
@pytest.mark.parametrize(
    "problem",
    [
        Conv((5, 4), (3, 2), (4, 2), strides=(2, 1), padding=1, groups=2, bias=True, activation="silu"),
        Transposed((4,), (3,), (2, 3), strides=2, output_padding=1, residual=True, activation="elu", **FIRST),
    ],
    ids=["conv", "transposed"],
)
@pytest.mark.slow
def test_check_grads_to_second_order(problem, implementation, x64):
    problem = problem.but(dtype="float64", implementation=implementation)
    check_grads(jax.jit(lambda arrays: problem.call(arrays)[0]), (problem.arrays(),), 2, modes=["rev"])


@pytest.mark.parametrize("implementation", forced("cudnn"))
@pytest.mark.slow
def test_backward_functions_have_both_modes_to_second_order(implementation, x64):
    problem = Conv((5,), (3,), (2, 3), "float64", strides=2, padding=1)
    arrays = problem.arrays()
    settings = dict(problem.geometry, implementation=implementation)

    @jax.jit
    def both(x, kernel, dy):
        dx = jcc.conv_backward_data(dy, kernel, x.shape, **settings)
        return dx, jcc.conv_backward_filter(x, dy, kernel.shape, **settings)

    check_grads(both, (arrays["x"], arrays["kernel"], problem.cotangent(arrays)), 2)


@over_routes(
    "second-order",
    {
        "relu": Conv(padding=1, bias=True, residual=True, activation="relu", precision="highest"),
        "depthwise": Conv(channels=(8, 8), groups=8, strides=2, activation="gelu", precision="highest"),
    },
)
def test_hessian_vector_product(problem):
    problem.check_second_order()
