"""The forms that the convolutions' arguments take, and the error for each that is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.problems import Conv
from support.routes import forced

import jax_cudnn_conv as jcc


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


X, KERNEL, DY = ones(2, 7, 6, 4), ones(3, 3, 4, 8), ones(2, 5, 4, 8)


def program(function, **settings):
    first = DY if function is jcc.conv_transpose else X
    return jax.jit(lambda x, kernel: function(x, kernel, **settings)).lower(first, KERNEL).as_text()


@pytest.mark.parametrize("function", [jcc.conv, jcc.conv_transpose])
@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("strides", [2, 2], 2),
        ("strides", (np.int64(2), np.uint8(1)), (2, 1)),
        ("strides", np.array([2, 1]), (2, 1)),
        ("dilation", np.int32(2), (2, 2)),
        ("groups", np.int64(1), 1),
        ("padding", [1, [0, np.int16(2)]], ((1, 1), (0, 2))),
        ("padding", np.array([[1, 0], [0, 2]]), ((1, 0), (0, 2))),
        ("padding", "same", 1),
        ("padding", "Same_Lower", "SAME_LOWER"),
        ("padding", "valid", 0),
        ("precision", lax.Precision.HIGHEST, "highest"),
        ("precision", ("default", "highest"), "highest"),
        ("activation", "identity", None),
        *(("activation", getattr(jax.nn, name), name) for name in reference.ACTIVATIONS[2:]),
    ],
)
def test_spellings_give_one_program(function, name, typed, clean):
    assert program(function, **{name: typed}) == program(function, **{name: clean})


def test_default_matmul_precision_applies():
    with jax.default_matmul_precision("highest"):
        by_default = program(jcc.conv)
    assert by_default == program(jcc.conv, precision="highest") != program(jcc.conv)


@pytest.mark.parametrize(
    ("x_type", "kernel_type", "result_type"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "float16", "float32"),
        ("uint8", "bfloat16", "bfloat16"),
        ("float32", "float64", "float64"),
    ],
)
def test_x_and_kernel_alone_set_the_type(x_type, kernel_type, result_type, x64):
    arrays = {
        "x": ones(2, 5, 8, dtype=x_type),
        "kernel": ones(3, 8, 8, dtype=kernel_type),
        "bias": ones(8, dtype="float64"),
        "residual": 2 * ones(2, 3, 8, dtype="float32"),
    }
    y = jax.jit(jcc.conv)(**arrays)
    assert y.dtype == result_type
    np.testing.assert_array_equal(reference.f64(y), 27)
    floats = {name: array for name, array in arrays.items() if array.dtype != np.uint8}
    gradients = jax.eval_shape(jax.grad(lambda floats: jcc.conv(**arrays | floats).sum()), floats)
    assert {name: g.dtype for name, g in gradients.items()} == {name: a.dtype for name, a in floats.items()}


@pytest.mark.parametrize("implementation", forced("cudnn", "cuda"))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(dtype, implementation):
    """A running sum of ones stops at 256 in bfloat16 and at 2,048 in float16."""

    def kernel_gradient(x):
        return jcc.conv_backward_filter(x, x, (1, 1, 8), groups=8, implementation=implementation)

    np.testing.assert_array_equal(
        reference.f64(jax.jit(kernel_gradient)(ones(2, 4096, 8, dtype=dtype))), 8192
    )


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_x_without_a_batch_is_one_sample(transposed, channels_first):
    class Unbatched(Conv):
        def call(self, arrays):
            y, none = super().call(arrays | {name: arrays[name][0] for name in ("x", "residual")})
            return y[None], none

    settings = {"transposed": transposed, "channels_first": channels_first}
    Unbatched(batch=1, strides=(2, 1), bias=True, residual=True, **settings).check()


def test_backward_functions_without_a_batch():
    assert jax.eval_shape(lambda: jcc.conv_backward_data(DY[0], KERNEL, X.shape[1:])).shape == X.shape[1:]
    np.testing.assert_array_equal(jcc.conv_backward_filter(X[0], DY[0], KERNEL.shape), 20 * KERNEL)


@pytest.mark.parametrize("implementation", forced("cudnn", "cuda"))
@pytest.mark.parametrize("transposed", [False, True])
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(transposed, implementation):
    problem = Conv(channels=(8, 8), groups=8, batch=0, bias=True, activation="relu", transposed=transposed)
    arrays = problem.arrays()
    results = jax.jit(problem.but(implementation=implementation).results)(arrays, problem.cotangent(arrays))
    assert results["y"].shape == ((0, 9, 8, 8) if transposed else (0, 5, 4, 8))
    assert results["dx"].shape == arrays["x"].shape
    for name in ("kernel", "bias"):
        np.testing.assert_array_equal(results[f"d{name}"], np.zeros_like(arrays[name]), strict=True)


def test_any_other_callable_is_applied_after_the_convolution():
    problem = Conv(bias=True, residual=True, channels_first=True, precision="highest")
    arrays = problem.arrays()
    # Its axis shows that it sees the caller's layout.
    y, _ = jax.jit(problem.but(activation=lambda z: jnp.cumsum(z, axis=1)).call)(arrays)
    reference.assert_close(y, problem.pre_activation(arrays).cumsum(axis=1), terms=16 * problem.fan_in)


GOOD = {
    jcc.conv: {"x": X, "kernel": KERNEL},
    jcc.conv_transpose: {"x": DY, "kernel": KERNEL},
    jcc.conv_backward_data: {"dy": DY, "kernel": KERNEL, "input_shape": X.shape},
    jcc.conv_backward_filter: {"x": X, "dy": DY, "kernel_shape": KERNEL.shape},
    jcc.conv_batch_norm: {"x": X, "kernel": KERNEL},
}
BAD_FOR_ALL = [
    ({"strides": 0}, "strides.*at least 1.*0"),
    ({"strides": (1, 1, 1)}, r"strides.*2 entries.*\(1, 1, 1\)"),
    ({"strides": 1.5}, "strides.*integers.*1.5"),
    ({"strides": None}, "strides.*integers.*None"),
    ({"dilation": (1, -1)}, "dilation.*at least 1.*-1"),
    ({"padding": "FULL"}, "padding.*SAME.*FULL"),
    ({"padding": [1]}, r"padding.*2 entries.*\[1\]"),
    ({"padding": [(1, 2, 3), 0]}, r"padding.*pair.*\(1, 2, 3\)"),
    ({"padding": 0.5}, "padding.*integers.*0.5"),
    ({"groups": 0}, "groups.*at least 1.*0"),
    ({"groups": 3}, "groups.*divide.*8.*3"),
    ({"precision": "best"}, "precision.*highest.*best"),
    ({"implementation": "triton"}, "implementation.*cudnn.*triton"),
]
BAD_WITH_A_KERNEL = [
    ({"x": ones(7, 6)}, r"x.*4 dimensions.*\(7, 6\)"),
    ({"x": ones(1, 2, 7, 6, 4)}, r"x.*4 dimensions.*\(1, 2, 7, 6, 4\)"),
    ({"x": ones(2, 7, 6, 5)}, "x has 5 channels.*needs [48]"),
    ({"channels_first": True}, "x has [57] channels.*first.*needs 3"),
    ({"x": None}, "x.*array.*NoneType"),
    ({"kernel": ones(4, 8)}, "kernel.*3, 4 or 5 dimensions.*2"),
    ({"kernel": ones(1, 1, 1, 1, 4, 8)}, "kernel.*3, 4 or 5 dimensions.*6"),
    ({"kernel": ones(0, 3, 4, 8)}, r"kernel.*at least 1.*\(0, 3\)"),
    ({"kernel": KERNEL.astype(np.complex64)}, "kernel.*real.*complex64"),
    ({"bias": ones(3)}, r"bias.*\([48],\).*\(3,\)"),
    ({"residual": ones(8)}, r"residual.*\(2, .*\(8,\)"),
    ({"activation": "swiglu"}, "activation.*relu.*swiglu"),
    ({"activation": 3}, "activation.*name.*3"),
    ({"activation": "relu", "alpha": 0.1}, "alpha=0.1.*leaky_relu.*'relu'"),
    ({"activation": "elu", "alpha": np.nan}, "alpha.*finite.*nan"),
]
BAD = [
    *((function, *case) for function in GOOD for case in BAD_FOR_ALL),
    *((f, *case) for f in (jcc.conv, jcc.conv_transpose, jcc.conv_batch_norm) for case in BAD_WITH_A_KERNEL),
    (jcc.conv, {"x": X.astype(np.int32), "kernel": KERNEL.astype(np.int8)}, "float32.*int32 and int8"),
    (jcc.conv, {"groups": 2}, "x has 4 channels.*groups=2 needs 8"),
    (jcc.conv, {"dilation": 3}, r"x.*\(7, 6\).*smaller.*\(7, 7\)"),
    (jcc.conv, {"padding": -4}, "x.*padding.*smaller"),
    (jcc.conv_transpose, {"strides": 2, "output_padding": 2}, "output_padding.*less than.*2"),
    (jcc.conv_transpose, {"output_padding": -1}, "output_padding.*at least 0.*-1"),
    (jcc.conv_transpose, {"strides": 2, "output_padding": 1, "output_shape": (12, 10)}, "not both"),
    (jcc.conv_transpose, {"output_shape": (8, 6)}, r"output_shape.*\(5, 4\).*\(8, 6\)"),
    (jcc.conv_transpose, {"output_shape": X.shape}, "output_shape.*2 entries"),
    (jcc.conv_transpose, {"padding": 3}, r"padding.*\(1, 0\)"),
    (jcc.conv_backward_data, {"input_shape": (7, 6)}, r"input_shape.*4 dimensions.*\(7, 6\)"),
    (jcc.conv_backward_data, {"input_shape": (2, 7, 6, 5)}, "input_shape has 5 channels.*4"),
    (jcc.conv_backward_data, {"input_shape": (3, 7, 6, 4)}, r"dy.*\(3, 5, 4, 8\).*\(2, 5, 4, 8\)"),
    (jcc.conv_backward_filter, {"kernel_shape": 3}, "kernel_shape.*tuple.*3"),
    (jcc.conv_backward_filter, {"kernel_shape": (2, 3, 4, 8)}, r"dy.*\(2, 6, 4, 8\).*\(2, 5, 4, 8\)"),
    (jcc.conv_backward_filter, {"dy": DY[0]}, r"dy.*4 dimensions.*\(5, 4, 8\)"),
]


@pytest.mark.parametrize(("function", "changes", "message"), BAD)
def test_bad_input_is_named_while_tracing(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | changes))


@pytest.mark.parametrize("name", ["strides", "padding", "groups", "alpha"])
def test_a_traced_setting_is_named(name):
    with pytest.raises(TypeError, match=f"{name}.*known while tracing"):
        jax.eval_shape(lambda value: jcc.conv(X, KERNEL, activation="elu", **{name: value}), 1)
