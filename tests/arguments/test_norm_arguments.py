"""The error for each wrong argument of `batch_norm` and `conv_batch_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc

X, VECTOR = np.ones((2, 5, 4), np.float32), np.ones(4, np.float32)
conv_batch_norm = functools.partial(jcc.conv_batch_norm, kernel=np.ones((1, 4, 4), np.float32))


@pytest.mark.parametrize("function", [jcc.batch_norm, conv_batch_norm], ids=["batch_norm", "conv_batch_norm"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": VECTOR}, r"x.*dimensions.*\(4,\)"),
        ({"x": X.astype(np.int32)}, "x.*float32.*int32"),
        ({"x": X.astype(np.complex64)}, "x.*real.*complex64"),
        ({"scale": VECTOR[:3]}, r"scale.*\(4,\).*\(3,\)"),
        ({"bias": VECTOR[None]}, r"bias.*\(4,\).*\(1, 4\)"),
        ({"mean": VECTOR}, "mean.*without var"),
        ({"var": VECTOR}, "var.*without mean"),
        ({"mean": VECTOR, "var": 1.0}, r"var.*\(4,\).*\(\)"),
        ({"eps": -1e-5}, "eps.*0 or more.*-1e-05"),
        ({"eps": None}, "eps.*number.*None"),
        ({"residual": X[0]}, r"residual.*\(2, 5, 4\).*\(5, 4\)"),
        ({"mask": X}, "mask.*boolean.*float32"),
        ({"mask": np.ones((2, 5), bool)}, r"mask.*\(2, 5, 4\).*\(2, 5\)"),
        ({"mask": np.ones((1, 2, 5, 4), bool)}, r"mask.*\(2, 5, 4\).*\(1, 2, 5, 4\)"),
        ({"activation": "swiglu"}, "activation.*relu.*swiglu"),
        ({"alpha": 0.2}, "alpha=0.2.*leaky_relu"),
        ({"axis_index_groups": [[0]]}, "axis_index_groups.*axis_name"),
        ({"implementation": "triton"}, "implementation.*cudnn.*triton"),
    ],
)
def test_bad_input_is_named_while_tracing(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: function(**{"x": X} | changes))


@pytest.mark.parametrize("function", [jcc.batch_norm, conv_batch_norm], ids=["batch_norm", "conv_batch_norm"])
@pytest.mark.parametrize(
    "changes",
    [
        *({"activation": activation} for activation in ("relu", "relu6", "silu", "gelu", jnp.tanh)),
        *({"activation": name, "alpha": alpha} for name in ("leaky_relu", "elu") for alpha in (0, -0.1)),
        {"residual": X},
    ],
)
def test_in_place_refuses_what_it_cannot_invert(function, changes):
    with pytest.raises(ValueError, match=f"inplace.*{next(iter(changes))}"):
        jax.eval_shape(lambda: function(X, inplace=True, **changes))
