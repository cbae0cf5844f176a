"""Which native calls a forced route emits, and what it refuses. Lowering for CUDA needs no GPU."""

import jax
import numpy as np
import pytest
from support.norm_problems import ConvNorm, Norm
from support.problems import Conv
from support.programs import call_names, cuda_text

import jax_cudnn_conv as jcc

DENSE = Conv(dtype="float16", padding=1)
DEPTHWISE = DENSE.but(channels=(8, 8), groups=8)
NORM = Norm(dtype="float16")
FOUR_PASSES = ["norm_apply", "norm_backward_apply", "norm_backward_reduce", "norm_statistics"]


def lowered(problem, route, wanted=()):
    """The value, and the gradients of the `wanted` arguments. The others are asked for, then dropped."""
    arrays = problem.arrays()

    def program(arrays, dy):
        y, backward = jax.vjp(lambda arrays: problem.but(implementation=route).call(arrays)[0], arrays)
        (gradients,) = backward(dy)
        return y, [gradients[name] for name in wanted]

    with problem.types():
        return cuda_text(program, arrays, problem.cotangent(arrays))


@pytest.mark.parametrize(
    ("problem", "route", "prefix"), [(DENSE, "cudnn", "cudnn_conv"), (DEPTHWISE, "cuda", "depthwise")]
)
@pytest.mark.parametrize(
    ("transposed", "wanted", "passes"),
    [
        (False, (), ["fprop"]),
        (False, ("x",), ["dgrad", "fprop"]),
        (False, ("kernel",), ["fprop", "wgrad"]),
        (False, ("bias",), ["fprop"]),
        (False, ("x", "kernel"), ["dgrad", "fprop", "wgrad"]),
        (True, (), ["dgrad"]),
        (True, ("kernel",), ["dgrad", "wgrad"]),
        (True, ("x", "kernel"), ["dgrad", "fprop", "wgrad"]),
    ],
)
def test_only_the_passes_that_are_used_are_emitted(problem, route, prefix, transposed, wanted, passes):
    # Without a stride, dgrad may run as fprop.
    text = lowered(problem.but(transposed=transposed, strides=2, bias=True, activation="relu"), route, wanted)
    convolutions = [name for name in call_names(text) if (route, name) != ("cuda", "norm_backward_reduce")]
    assert convolutions == [f"{prefix}_{name}" for name in passes]
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("problem", "route", "wanted", "calls"),
    [
        (NORM, "cuda", (), ["norm_apply", "norm_statistics"]),
        (NORM, "cuda", ("x",), FOUR_PASSES),
        (NORM, "cuda", ("scale",), ["norm_apply", "norm_backward_reduce", "norm_statistics"]),
        (NORM.but(given=True), "cuda", ("x",), ["norm_apply", "norm_backward_apply"]),
        (NORM, "cudnn", (), ["cudnn_norm_forward"]),
        (NORM, "cudnn", ("x",), ["cudnn_norm_backward", "cudnn_norm_forward"]),
        (NORM.but(given=True), "cudnn", (), ["cudnn_norm_inference"]),
        # The depthwise kernel finds the statistics.
        (ConvNorm(channels=(8, 8), groups=8), "cuda", (), ["depthwise_fprop", "norm_apply"]),
        (
            ConvNorm(channels=(8, 8), groups=8),
            "cuda",
            ("x", "kernel"),
            ["depthwise_fprop", "depthwise_norm_backward", "norm_apply", "norm_backward_reduce"],
        ),
        (ConvNorm(), "xla", ("x", "kernel", "scale"), []),
    ],
)
def test_calls_of_batch_norm(problem, route, wanted, calls):
    assert call_names(lowered(problem, route, wanted)) == calls


@pytest.mark.parametrize(
    ("groups", "route", "call"), [(1, "cudnn", "cudnn_conv_fprop"), (8, "cuda", "depthwise_fprop")]
)
def test_inference_is_one_call(groups, route, call):
    problem = ConvNorm(channels=(8, 8), groups=groups, given=True, activation="relu", implementation=route)
    assert call_names(cuda_text(problem.call, problem.arrays())) == [call]


# The table of routes against features: for each route that lacks one, what its error must say.
FEATURES = {
    "dense": (DENSE.but(dtype="float32"), {}),
    "grouped": (DENSE.but(dtype="float32", groups=2), {}),
    "transposed": (DENSE.but(dtype="float32", transposed=True), {}),
    "float64": (DENSE.but(dtype="float64"), {"cuda": "depthwise|float64"}),
    "depthwise": (DEPTHWISE, {}),
    "depthwise-transposed": (DEPTHWISE.but(transposed=True), {}),
    "depthwise-float64": (DEPTHWISE.but(dtype="float64"), {"cuda": "float64"}),
    "norm": (NORM.but(activation="silu", residual=True), {}),
    "norm-given": (NORM.but(given=True), {}),
    "norm-mask": (NORM.but(mask=(4, 1, 1, 1)), {"cudnn": "mask"}),
    "norm-in-place": (NORM.but(inplace=True), {"cudnn": "inplace"}),
    "conv-norm": (ConvNorm(), {}),
    "conv-norm-mask": (ConvNorm(channels=(8, 8), groups=8, mask=(2, 1, 1, 1)), {"cudnn": "mask"}),
}


@pytest.mark.parametrize("route", ["cudnn", "cuda"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_route_has_a_feature_or_says_why_not(feature, route, plan_for):
    plan_for("H200")
    problem, lacking = FEATURES[feature]
    if route in lacking:
        with pytest.raises(jcc.UnsupportedError, match=lacking[route]):
            lowered(problem, route, ("x",))
    else:
        calls = call_names(lowered(problem, route, ("x",)))
        assert {call.startswith("cudnn") for call in calls} == {route == "cudnn"}


def test_our_kernels_take_no_dense_layer_before_ampere(plan_for):
    plan_for("T4")
    with pytest.raises(jcc.UnsupportedError, match="depthwise"):
        lowered(DENSE, "cuda")


def test_cudnn_has_no_axis_name():
    def synchronised(x):
        return jcc.batch_norm(x, axis_name="i", implementation="cudnn")

    with pytest.raises(jcc.UnsupportedError, match="axis_name"):
        jax.eval_shape(jax.vmap(synchronised, axis_name="i"), np.ones((2, 4, 8), np.float32))


@pytest.mark.parametrize("route", ["cudnn", "cuda"])
@pytest.mark.parametrize(
    "problem", [DEPTHWISE, DEPTHWISE.but(transposed=True), NORM], ids=["conv", "transposed", "norm"]
)
def test_a_native_route_on_a_cpu_is_an_error(problem, route):
    arrays = jax.device_put(problem.arrays(), jax.devices("cpu")[0])
    with pytest.raises(jcc.UnsupportedError, match="GPU"):
        jax.jit(problem.but(implementation=route).call)(arrays)


@pytest.mark.parametrize("problem", [DENSE, NORM], ids=["conv", "norm"])
def test_xla_can_be_forced_on_any_platform(problem):
    problem.but(implementation="xla", residual=True, activation="relu").check()
