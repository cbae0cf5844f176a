"""Absurd sizes, symbolic shapes and odd activations: each works, or is refused by name."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

RNG = np.random.default_rng(0)
X, KERNEL = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 6, 6, 4), (3, 3, 4, 4)])


def line_or_image(rank):
    return (X, KERNEL) if rank == 2 else (X[:, 0], KERNEL[0])


@pytest.mark.parametrize(
    ("function", "rank", "keywords"),
    [
        (jcc.conv, 2, {"padding": 2**31}),
        (jcc.conv, 1, {"padding": 2**31}),
        (jcc.conv, 1, {"padding": [(-(2**40), 2**40)]}),
        (jcc.conv, 2, {"padding": 2**29}),
        (jcc.conv, 2, {"padding": 10**30}),
        (jcc.conv, 2, {"padding": 2**29, "strides": 2**29}),
        (jcc.conv, 2, {"strides": 2**64}),
        (jcc.conv, 2, {"dilation": 2**62, "padding": "SAME"}),
        (jcc.conv, 2, {"dilation": 2**29, "padding": "SAME"}),
        (jcc.conv_batch_norm, 2, {"padding": 2**31}),
        (jcc.conv_transpose, 2, {"strides": 10**9}),
        (jcc.conv_transpose, 1, {"strides": 10**9, "padding": "SAME"}),
        (jcc.conv_transpose, 2, {"dilation": 10**8}),
        (jcc.conv_transpose, 2, {"padding": -(2**30)}),
        (jcc.conv_transpose, 2, {"strides": 10**8, "output_shape": 5 * 10**8 + 3}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_absurd_sizes_are_refused(function, rank, keywords):
    with pytest.raises(ValueError, match="too large"):
        function(*line_or_image(rank), **keywords)


def test_absurd_shapes_of_gradients_are_refused():
    side = 5 * 10**8 + 3
    with pytest.raises(ValueError, match="too large"):
        jcc.conv_backward_data(X, KERNEL, (2, side, side, 4), strides=10**8)
    with pytest.raises(ValueError, match="too large"):
        jcc.conv_backward_filter(X, X, (2**30 + 1, 2**30 + 1, 4, 4), padding=2**29)


@pytest.mark.parametrize(
    ("function", "x", "kernel", "keywords"),
    [
        (jcc.conv, (1, 2**32, 1), (3, 1, 1), {"padding": 1}),
        (jcc.conv_transpose, (1, 64, 64, 64, 1024), (16, 16, 16, 3, 1024), {"strides": 16}),
    ],
)
def test_sizes_that_are_merely_huge_are_taken(function, x, kernel, keywords):
    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (x, kernel))
    assert jax.eval_shape(functools.partial(function, **keywords), *operands).size > 2**31


@pytest.mark.parametrize(
    "window",
    [
        ((2**30,) * 2, [(2**30, 2**30)] * 2),
        ((2**30,) * 2, [(0, 0)] * 2, (2**30,) * 2),
        ((1, 1), "SAME", None, (2**30,) * 2),
    ],
)
def test_what_lax_computes_without_writing_out_the_zeros_is_left_to_it(window):
    ours, theirs = (
        jax.make_jaxpr(lambda x, f=f: f(x, KERNEL, *window, dimension_numbers=("NHWC", "HWIO", "NHWC")))(X)
        for f in (jcc.conv_general_dilated, lax.conv_general_dilated)
    )
    assert str(ours) == str(theirs)


def exported(function, spec, x):
    shape = jax.export.symbolic_shape(spec, like=x.shape)
    return jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, x.dtype))


@pytest.mark.parametrize("function", [jcc.conv, jcc.conv_transpose])
def test_a_symbolic_size_works_where_it_decides_the_result(function):
    layer = functools.partial(function, kernel=KERNEL, padding=1, precision="highest")
    np.testing.assert_allclose(exported(layer, "n, h, w, _", X).call(X), layer(X), atol=1e-5)


@pytest.mark.parametrize("keywords", [{}, {"padding": "SAME", "strides": 2}])
def test_a_symbolic_size_is_named_where_it_does_not(keywords):
    with pytest.raises(ValueError, match="symbolic spatial size"):
        exported(lambda x: jcc.conv(x, KERNEL, **keywords), "_, h, _, _", X)


LAYERS = {
    "conv": lambda x, **keywords: jcc.conv(x, KERNEL, KERNEL[0, 0, 0], precision="highest", **keywords),
    "batch_norm": lambda x, **keywords: jcc.batch_norm(x, **keywords)[0],
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", [nn.PReLU, functools.partial(nn.PReLU, name="slope"), dict])
def test_a_class_is_no_activation(layer, activation):
    with pytest.raises(TypeError, match=r"got the class (PReLU|dict)"):
        LAYERS[layer](X, activation=activation)


def test_a_scalar_type_is_a_function_that_casts():
    assert jcc.conv(X, KERNEL, activation=jnp.bfloat16).dtype == jnp.bfloat16


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "implementation", [None, pytest.param("cudnn", marks=pytest.mark.gpu)], ids=["default", "cudnn"]
)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Swish", jax.nn.swish),
        ("hard_swish", jax.nn.hard_swish),
        ("sigmoid", jax.nn.sigmoid),
        ("tanh", jnp.tanh),
        ("gelu_exact", functools.partial(jax.nn.gelu, approximate=False)),
    ],
)
def test_a_name_and_its_function_give_what_the_function_gives_afterwards(
    layer, implementation, name, function
):
    def value_and_gradient(activation):
        call = functools.partial(LAYERS[layer], activation=activation, implementation=implementation)
        y, backward = jax.vjp(call, X)
        return y, *backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    *fused, unfused = jax.jit(
        lambda: [value_and_gradient(a) for a in (name, function, lambda x: function(x))]
    )()
    for results in fused:
        for got, expected in zip(results, unfused):
            np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
