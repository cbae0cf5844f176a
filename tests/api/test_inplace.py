"""In-place batch norm: its results, what it keeps, and the limits that docs/batch-norm.md states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.norm_problems import Norm
from support.programs import cuda_text
from support.reference import f64
from support.routes import forced, over_routes

import jax_cudnn_conv as jcc

IN_PLACE = Norm(inplace=True)
LEAKY = IN_PLACE.but(activation="leaky_relu")

# For each type: the largest |bias / scale|, and the lowest bias under ELU at scale 1, at which the
# gradients are within 1%.
SAFE_RATIO = {"bfloat16": 10, "float16": 100, "float32": 1e5, "float64": 1e14}
SAFE_ELU_BIAS = {"bfloat16": -1, "float16": -3, "float32": -11, "float64": -11}


@over_routes(
    "in-place",
    {
        "no-activation": IN_PLACE,
        "no-parameters": LEAKY.but(dtype="bfloat16", scale=False, bias=False),
        "leaky-relu-first": LEAKY.but(shape=(4, 35, 5, 3), dtype="float16", alpha=0.2, channels_first=True),
        "leaky-relu-many-rows": LEAKY.but(shape=(7, 61, 59, 8)),
        "elu": IN_PLACE.but(activation="elu"),
        "elu-scaled-float64": IN_PLACE.but(shape=(61, 3), dtype="float64", activation="elu", alpha=0.5),
        "masked": LEAKY.but(dtype="bfloat16", mask=(4, 5, 3, 1)),
        "given": LEAKY.but(given=True),
    },
)
def test_in_place(problem):
    problem.check()


@pytest.mark.parametrize("implementation", forced("cuda"))
def test_negative_scales_give_what_they_give_out_of_place(implementation):
    problem, scale = LEAKY.but(implementation=implementation), np.full(16, -1, np.float32)
    results = [problem.but(inplace=inplace).check(scale=scale) for inplace in (True, False)]
    reference.assert_close(results[0]["y"], results[1]["y"])


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_zero_scales_and_saturated_elu_stay_finite(dtype, implementation):
    problem = Norm((256, 4), dtype, inplace=True, activation="elu", implementation=implementation)
    arrays = problem.arrays() | {"scale": np.float32([0, 0, 1, 0]), "bias": np.float32([0, 0.5, -30, -30])}
    dy = problem.cotangent(arrays | {"scale": np.ones(4), "bias": np.zeros(4)})
    results = jax.jit(problem.results)(arrays, dy)
    for name, result in results.items():
        assert np.isfinite(f64(result)).all(), name
    floored = problem.expected(arrays | {"scale": np.maximum(arrays["scale"], problem.eps)}, dy)
    reference.assert_close(results["y"], floored["y"].value)
    # A zero-initialised block learns: its scale's gradient is the true one, even from float16's subnormals.
    assert f64(results["dscale"])[0] == pytest.approx(floored["dscale"].value[0], rel=0.01)


def gradient_errors(problem, scale, bias):
    """Per channel, the largest error of the three gradients, each in units of its own typical size."""
    problem = problem.but(shape=(4096, len(bias)))
    arrays = problem.arrays()
    arrays |= {name: np.asarray(v, arrays[name].dtype) for name, v in (("scale", scale), ("bias", bias))}
    norm = problem.reference(arrays)
    dy = reference.normal(np.random.default_rng(1), problem.shape, problem.dtype, norm.normalised / 4)
    with problem.types():
        results = jax.device_get(jax.jit(problem.results)(arrays, dy))
    expected = norm.gradients(dy)
    errors = [
        np.linalg.norm(f64(results["dx"]) - expected["x"], axis=0) / np.linalg.norm(expected["x"], axis=0)
    ]
    for name in ("scale", "bias"):
        size = np.abs(expected[name]) + np.linalg.norm(expected["residual"], axis=0)
        errors.append(np.abs(results[f"d{name}"] - expected[name]) / size)
    return np.max(errors, axis=0)


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("dtype", SAFE_RATIO)
def test_the_safe_range_of_bias_over_scale(dtype, implementation):
    scale = np.tile([1.0, -1.0], 16)
    bias = np.append(np.linspace(-1, 1, 31), 30) * SAFE_RATIO[dtype]
    errors = gradient_errors(LEAKY.but(dtype=dtype, implementation=implementation), scale, bias)
    assert errors[:-1].max() < 0.01 < errors[-1]


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("dtype", SAFE_ELU_BIAS)
def test_the_safe_range_of_elu(dtype, implementation):
    bias = np.append(np.linspace(SAFE_ELU_BIAS[dtype], 1, 31), SAFE_ELU_BIAS[dtype] - 8)
    problem = IN_PLACE.but(dtype=dtype, activation="elu", implementation=implementation)
    errors = gradient_errors(problem, np.ones(32), bias)
    assert errors[:-1].max() < 0.01 < errors[-1]


def test_the_backward_pass_keeps_y_and_vectors_but_never_x():
    arrays = LEAKY.arrays()
    y, backward = jax.jit(lambda arrays: jax.vjp(lambda a: LEAKY.call(a)[0], arrays))(arrays)
    (kept,) = (saved for saved in jax.tree.leaves(backward) if saved.size > 5 * LEAKY.channels)
    np.testing.assert_array_equal(kept, y)


@pytest.mark.parametrize(("inplace", "aliased"), [(True, ["apply", "backward_apply"]), (False, [])])
def test_y_aliases_x_and_dx_aliases_dy(inplace, aliased):
    problem = LEAKY.but(inplace=inplace, implementation="cuda")
    arrays = problem.arrays()

    def both_passes(arrays, dy):
        y, backward = jax.vjp(lambda arrays: problem.call(arrays)[0], arrays)
        return y, backward(dy)

    lines = cuda_text(both_passes, arrays, arrays["x"]).splitlines()
    calls = [line for line in lines if "@jcc_norm_" in line and "operand_index = 0" in line]
    assert sorted(line.split("@jcc_norm_")[1].split("(")[0] for line in calls) == aliased


def test_the_twin_saves_an_activation_for_each_block():
    kernels, x = [np.zeros((3, 3, 8, 8), np.float32)] * 5, np.zeros((8, 32, 32, 8), np.float32)

    def temporary_bytes(inplace):
        def loss(kernels, x):
            for kernel in kernels:
                z = jcc.conv(x, kernel, padding=1)
                x, _, _ = jcc.batch_norm(z, activation="leaky_relu", inplace=inplace)
            return jnp.sum(x * x)

        on_cpu = jax.device_put((kernels, x), jax.devices("cpu")[0])
        return jax.jit(jax.grad(loss)).lower(*on_cpu).compile().memory_analysis().temp_size_in_bytes

    saved = temporary_bytes(inplace=False) - temporary_bytes(inplace=True)
    # The two blocks that are at work when memory peaks hold their arrays either way.
    assert round(saved / x.nbytes) >= len(kernels) - 2
