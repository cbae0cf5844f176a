"""Values, statistics and gradients of `batch_norm`. On our kernels, every result must also repeat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import reference
from support.norm_problems import Norm
from support.routes import forced, over_routes

import jax_cudnn_conv as jcc

FIRST = {"channels_first": True}

TRAINING = {
    "rank-2-float16": Norm((37, 64), "float16"),
    "rank-2-first": Norm((37, 8), **FIRST),
    "rank-3-bfloat16-first": Norm((3, 16, 11), "bfloat16", **FIRST),
    "rank-3-float64": Norm((3, 11, 6), "float64"),
    "rank-4-bfloat16": Norm((4, 7, 5, 32), "bfloat16"),
    "rank-4-float64-first": Norm((3, 8, 5, 3), "float64", **FIRST),
    "rank-5-float16-first": Norm((2, 8, 3, 5, 3), "float16", **FIRST),
    "rank-6": Norm((2, 3, 1, 3, 2, 8)),
    "1-channel": Norm((5, 41, 1)),
    "3-channels": Norm((7, 9, 11, 3), "float16"),
    "35-channels-first": Norm((3, 35, 7, 5), "float16", **FIRST),
    "many-rows-odd-channels": Norm((40001, 5)),
    "no-scale": Norm(scale=False),
    "no-bias": Norm(dtype="float16", bias=False),
    "no-parameters": Norm(dtype="bfloat16", scale=False, bias=False),
    "large-eps": Norm(eps=0.5),
    "residual": Norm(dtype="float16", residual=True),
    "identity": Norm(activation="identity"),
    "relu": Norm((4, 5, 3, 64), "bfloat16", activation="relu"),
    "relu-residual": Norm((4, 5, 3, 64), "float16", activation="relu", residual=True),
    "relu-residual-float32-first": Norm((4, 8, 5, 3), activation="relu", residual=True, **FIRST),
    "relu6": Norm((9, 11, 24), "float16", activation="relu6"),
    "relu6-residual": Norm((9, 11, 6), activation="relu6", residual=True),
    "leaky-relu": Norm(activation="leaky_relu"),
    "leaky-relu-negative-slope": Norm(dtype="float16", activation="leaky_relu", alpha=-0.5, residual=True),
    "elu": Norm(dtype="bfloat16", activation="elu"),
    "elu-scaled-float64": Norm(dtype="float64", activation="elu", alpha=0.5, residual=True),
    "silu": Norm(dtype="bfloat16", activation="silu"),
    "silu-residual": Norm((61, 3), activation="silu", residual=True),
    "gelu": Norm(activation="gelu"),
    "gelu-residual-float64": Norm((61, 4), "float64", activation="gelu", residual=True),
}

# Rows that are narrower than a vector, wider than a block, ragged, or shared among many blocks.
TILINGS = {
    "2-channels": Norm((1001, 2), "bfloat16"),
    "12-channels": Norm((333, 12), "bfloat16"),
    "144-channels": Norm((3, 7, 7, 144), "bfloat16"),
    "1027-channels": Norm((19, 1027)),
    "2056-channels": Norm((3, 7, 2056), "float16"),
    "2056-channels-float32": Norm((21, 2056)),
    "many-rows": Norm((7, 61, 59, 16), "bfloat16"),
    "relu-residual-odd-channels": Norm((61, 35), "bfloat16", activation="relu", residual=True),
}

GIVEN = {
    "plain": Norm(),
    "one-row": Norm((1, 8), "float16"),
    "no-parameters-float64": Norm((9, 3), "float64", scale=False, bias=False),
    "relu-residual": Norm(dtype="bfloat16", activation="relu", residual=True),
    "silu-first": Norm((3, 35, 7), "float16", activation="silu", **FIRST),
    "ignores-the-mask": Norm(mask=(4, 5, 1, 1)),
}

MASKED = {
    "positions": Norm(dtype="bfloat16", mask=(4, 5, 3, 1)),
    "samples": Norm((7, 5, 3, 8), mask=(7, 1, 1, 1), activation="relu"),
    "elements": Norm((9, 7, 12), "float16", mask=(9, 7, 12), activation="silu", residual=True),
    "lower-rank": Norm((4, 9, 35), mask=(9, 1)),
    "samples-by-channels": Norm((9, 5, 4), "float64", mask=(9, 1, 4)),
    "scalar": Norm(mask=()),
    "positions-first": Norm((4, 8, 13), "float16", mask=(4, 1, 13), **FIRST),
    "lower-rank-first": Norm((4, 6, 5, 6), mask=(6,), **FIRST),
    "many-rows": Norm((9001, 8), mask=(9001, 1)),
}


@over_routes("norm", TRAINING, on_gpu=TILINGS)
def test_training(problem):
    problem.check()


@over_routes("norm-given", {name: problem.but(given=True) for name, problem in GIVEN.items()})
def test_given_statistics(problem):
    problem.check()


@over_routes("norm-masked", MASKED)
def test_masks(problem):
    problem.check()


@pytest.mark.parametrize("implementation", forced("cuda"))
def test_what_the_mask_leaves_out_cannot_reach_the_statistics(implementation):
    x = np.array([[np.nan, 5], [1, 5], [np.inf, 5], [3, 5]], np.float32)
    mask = np.array([[0, 0], [1, 0], [0, 0], [1, 0]], bool)
    y, mean, var = jax.jit(lambda x: jcc.batch_norm(x, mask=mask, eps=3.0, implementation=implementation))(x)
    reference.assert_close(mean, [2, 0])
    reference.assert_close(var, [1, 0])
    reference.assert_close(y, (x - [2, 0]) / np.sqrt([4, 3]))


@pytest.mark.parametrize("implementation", forced("cudnn", "cuda"))
def test_computed_statistics_carry_no_gradient_and_given_ones_pass_theirs_on(implementation):
    arrays = Norm(given=True).arrays()

    def total(arrays):
        _, *computed = jcc.batch_norm(arrays["x"], arrays["scale"], implementation=implementation)
        _, mean, var = jcc.batch_norm(**arrays, implementation=implementation)
        return jnp.sum(sum(computed) + 2 * mean + 3 * var)

    for name, gradient in jax.jit(jax.grad(total))(arrays).items():
        np.testing.assert_array_equal(gradient, {"mean": 2, "var": 3}.get(name, 0), err_msg=name)


@over_routes(
    "norm-second-order",
    {
        "silu": Norm((9, 5, 8), activation="silu"),
        "relu-residual": Norm((9, 5, 8), activation="relu", residual=True),
        "given": Norm((9, 8), given=True, activation="gelu"),
        "masked-first": Norm((9, 3, 5), mask=(9, 1, 5), **FIRST),
        "in-place": Norm((9, 5, 8), inplace=True, activation="leaky_relu", alpha=0.2),
    },
)
def test_hessian_vector_product(problem):
    problem.check_second_order()


@pytest.mark.parametrize("implementation", forced("cuda"))
@pytest.mark.parametrize("others", [{"residual": True}, {"inplace": True}], ids=str)
@pytest.mark.slow
def test_check_grads_to_second_order(others, implementation, x64):
    problem = Norm((7, 3), "float64", activation="elu", implementation=implementation, **others)
    check_grads(jax.jit(lambda arrays: problem.call(arrays)[0]), (problem.arrays(),), 2, modes=["rev"])


class OverNamedAxis(Norm):
    """The first axis is mapped, and synchronising over it must give the whole array's results."""

    def call(self, arrays):
        split = {name: arrays[name] for name in ("x", "residual") if name in arrays}
        split |= {"mask": self.settings["mask"]} if self.mask else {}
        shared = arrays | self.settings | self.pick("inplace", "implementation")
        y, mean, var = jax.vmap(lambda part: jcc.batch_norm(**shared | part, axis_name="i"), axis_name="i")(
            split
        )
        return y, {"mean": mean[-1], "var": var[-1]}

    native_routes = ("cuda",)


@over_routes(
    "norm-synchronised",
    {
        "relu-residual": OverNamedAxis(dtype="bfloat16", activation="relu", residual=True),
        "unequal-counts": OverNamedAxis((4, 3, 6), mask=(4, 3, 1)),
        "a-member-with-no-values": OverNamedAxis((4, 3, 8), mask=(4, 1, 1)),
        "in-place": OverNamedAxis(inplace=True, activation="leaky_relu"),
    },
)
def test_axis_name(problem):
    problem.check()


def test_any_other_callable_is_applied_after_the_norm():
    arrays = Norm(residual=True).arrays()
    y, _, _ = jax.jit(lambda arrays: jcc.batch_norm(**arrays, activation=jnp.tanh))(arrays)
    reference.assert_close(y, np.tanh(reference.BatchNorm(**arrays).z), terms=60)
