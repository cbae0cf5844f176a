"""Every form that the search may try gives the pass's own result. The inner pass runs on its twin."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from support.planning import make_problem, random_operands

from jax_cudnn_conv._backends.cudnn import taps
from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._rewrites.bands import Bands
from jax_cudnn_conv._rewrites.channels import MergeGroups, PadChannels, RepeatChannels
from jax_cudnn_conv._rewrites.pixel_blocks import PixelBlocks
from jax_cudnn_conv._rewrites.table import REWRITES
from jax_cudnn_conv._tuning import forms
from jax_cudnn_conv._tuning.plan import Plan

SHAPES = {
    "stem": {"size": (12, 16), "kernel": 7, "stride": 2, "padding": (3, 3), "channels": (3, 4)},
    "ragged stem": {"size": (9, 7), "kernel": 3, "stride": 2, "padding": (0, 1), "channels": (1, 3)},
    "patches": {"size": (4, 6, 4), "kernel": 2, "stride": 2, "channels": (4, 2)},
    "dilated": {"size": (16,), "kernel": 3, "dilation": 2, "padding": (2, 2), "channels": (2, 5)},
    "dilated and strided": {"size": (23,), "kernel": 2, "dilation": 3, "stride": 3, "padding": (5, 1)},
    "cropped": {"size": (6, 7), "kernel": 2, "stride": 2, "padding": (-1, 2), "channels": (2, 2)},
    "wide padding": {"size": (2,), "kernel": 2, "padding": (3, 4), "channels": (2, 3)},
    "grouped": {"size": (5, 4), "kernel": 3, "padding": (1, 1), "channels": (12, 8), "groups": 4},
    "thin strided groups": {"size": (8, 7), "kernel": 4, "stride": 2, "channels": (12, 6), "groups": 3},
}


def assert_plans_match(problem, plans):
    operands = random_operands(problem)
    runners = [plan.runner(problem) for plan in plans]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (want,), results = jax.jit(lambda *a: (problem.pass_.twin(*a), [run(*a) for run in runners]))(
            *operands
        )
    for plan, (got,) in zip(plans, results):
        np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-11, err_msg=str(plan))


def sampled_forms(problem):
    """The likeliest and the least likely form of each sequence of rewrites."""
    by_kind = {}
    for form in forms.ranked(problem) + forms.further(problem) + forms.last_resorts(problem):
        by_kind.setdefault(tuple(map(type, form)), []).append(form)
    return list(dict.fromkeys(form for kind, of in by_kind.items() if kind for form in (of[0], of[-1])))


def test_the_shapes_reach_every_rewrite():
    problems = (make_problem("dgrad", dtype="float64", **shape) for shape in SHAPES.values())
    reached = {type(rewrite) for problem in problems for form in sampled_forms(problem) for rewrite in form}
    # These two are for depthwise layers, and have tests of their own below.
    assert reached | {RepeatChannels, Bands} == set(REWRITES.values())


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("shape", SHAPES)
def test_forms_are_exact(x64, shape, op):
    problem = make_problem(op, dtype="float64", **SHAPES[shape])
    plans = [Plan("xla", form) for form in sampled_forms(problem)]
    assert plans
    assert [Plan.from_json(json.loads(json.dumps(plan.to_json()))) for plan in plans] == plans
    with jax.default_device(jax.devices("cpu")[0]):
        assert_plans_match(problem, plans)


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_patches_and_channel_multiplier(x64, op):
    patches = make_problem(op, (4, 6), 2, stride=2, dtype="float64")
    assert_plans_match(patches, [Plan("xla", (PixelBlocks((2, 2), (1, 1)),))])
    multiplier = make_problem(op, (6,), 3, channels=(3, 6), groups=3, dtype="float64")
    assert_plans_match(multiplier, [Plan("xla", (RepeatChannels(),))])


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    "window",
    [
        {"size": (7, 16), "kernel": 9, "padding": (4, 4)},
        {"size": (11, 19), "kernel": 3, "stride": 2, "dilation": 2, "padding": (-1, 3)},
        {"size": (4, 3, 5), "kernel": 3, "padding": (0, 2)},
    ],
)
def test_bands(x64, op, window):
    problem = make_problem(op, channels=(3, 3), groups=3, dtype="float64", **window)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_plans_match(problem, [Plan("xla", (Bands(),))])


@pytest.mark.parametrize(
    "size, kernel, offered", [(32, 31, True), (64, 9, True), (65, 9, False), (32, 7, False)]
)
def test_only_large_windows_on_narrow_images_get_bands(size, kernel, offered):
    padding = (kernel // 2,) * 2
    problem = make_problem("fprop", (size, size), kernel, padding=padding, channels=(8, 8), groups=8)
    assert bool(forms.banded(problem)) == offered


@pytest.mark.parametrize("shape", ["stem", "dilated", "cropped", "wide padding", "patches"])
def test_each_taps_product_shifts_into_place(x64, shape):
    problem = make_problem("fprop", dtype="float64", **SHAPES[shape] | {"stride": 1})
    x, w = random_operands(problem)
    products = x.reshape(-1, x.shape[-1]) @ w.reshape(-1, *w.shape[-2:])
    assert products.shape == taps.TapProducts().buffers(problem)[0].shape
    with jax.numpy_rank_promotion("raise"):
        y = taps.shifted_sum(problem, products)
    np.testing.assert_allclose(y, problem.pass_.twin(x, w)[0], atol=1e-11)


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("channels", [(5, 1), (1, 5), (1, 1)])
def test_a_product_with_one_channel_as_sums(x64, op, channels):
    assert_plans_match(make_problem(op, (3, 4), 1, channels=channels, dtype="float64"), [Plan("xla_sums")])


def test_the_gradient_from_two_channels_as_sums(x64):
    assert_plans_match(make_problem("dgrad", (3, 4), 1, channels=(5, 2), dtype="float64"), [Plan("xla_sums")])


def test_pixel_blocks_take_an_epilogue_along(x64):
    epilogue = Epilogue(bias=True, residual=True, activation=Activation("elu", 1.0))
    problem = make_problem("fprop", dtype="float64", epilogue=epilogue, **SHAPES["ragged stem"])
    assert_plans_match(problem, [Plan("xla", (PixelBlocks((2, 4), (1, 2)),))])


def test_a_stem_is_rewritten_for_tensor_cores():
    problem = make_problem("fprop", (96, 96), 7, stride=2, padding=(3, 3), channels=(3, 64), batch=64)
    assert not problem.is_aligned
    assert Plan("cudnn", forms.ranked(problem)[0]).problems(problem)[-1].is_aligned


@pytest.mark.parametrize(
    "op, channels, waits", [("wgrad", 3, True), ("wgrad", 31, False), ("fprop", 3, False)]
)
def test_only_a_much_larger_copy_of_x_is_made_again_for_wgrad(op, channels, waits):
    problem = make_problem(op, (8, 8), 3, channels=(channels, 8))
    traced = jax.make_jaxpr(Plan("xla", (PadChannels(),)).runner(problem))(*random_operands(problem))
    assert ("optimization_barrier" in str(traced)) == waits


def test_members_of_a_vmap_never_share_a_group():
    def merges(problem):
        return any(isinstance(rewrite, MergeGroups) for form in forms.ranked(problem) for rewrite in form)

    problem = make_problem("fprop", (8, 8), 3, channels=(32, 32), groups=8)
    assert merges(problem)
    assert not merges(dataclasses.replace(problem, pass_=problem.pass_.side_by_side(1)))


def test_copies_count_against_the_workspace_limit():
    problem = make_problem("fprop", (96, 96), 7, stride=2, channels=(3, 64), workspace_limit_mb=0)
    assert forms.ranked(problem) == [()]
