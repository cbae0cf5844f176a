"""The plans that only a search would pick, and the search itself, on a real GPU."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
from support.planning import TIMED, UPSAMPLING, make_problem, random_operands

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import hardware
from jax_cudnn_conv._backends.cudnn.graph import ACTIVATIONS
from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._rewrites.unfold import Unfold
from jax_cudnn_conv._tuning import choice, forms, trials
from jax_cudnn_conv._tuning.plan import Plan

pytestmark = pytest.mark.gpu
SAME = {"size": (14, 16), "kernel": 3, "padding": (1, 1), "channels": (64, 64)}


def assert_right(problem, plan, operands=None):
    operands = operands or random_operands(problem)
    got = jax.jit(plan.runner(problem))(*operands)
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(problem.pass_.twin)(*(operand.astype(np.float32) for operand in operands))
    for ours, exact in zip(
        [got[0], *(row for rows in got[1:] for row in rows)],
        [want[0], *(row for rows in want[1:] for row in rows)],
    ):
        scale = np.abs(exact[np.isfinite(exact)]).max()
        np.testing.assert_allclose(
            np.asarray(ours, np.float32), exact, rtol=2**-8, atol=2**-8 * scale, err_msg=str(plan)
        )


def shortlisted(candidates):
    return [plan for heat in candidates._heats() for plan in heat.plans()]


def fused_plans(problem):
    """One for each kind of engine that auto would time."""
    candidates = choice.candidates_of(problem)
    plans = candidates.configured(candidates.fused_plan())[:3]
    kinds = {
        (plan.backend, plan.form, plan.configuration.partition("_")[0]): plan for plan in reversed(plans)
    }
    built = list(filter(None, map(candidates.built, kinds.values())))
    assert built
    return built


@pytest.mark.parametrize(
    ("name", "shape", "wide_bias"),
    [
        *((name, {}, False) for name in ("identity", *ACTIVATIONS)),
        ("relu", {"op": "dgrad"}, True),
        ("relu", {"dtype": "float16"}, False),
        ("relu", {"dtype": "float32"}, False),
        ("relu", {"kernel": 1, "padding": (0, 0)}, False),
        ("relu6", {"kernel": 1, "padding": (0, 0), "channels": (16, 96)}, True),
    ],
)
def test_cudnns_epilogue_has_jax_nns_values_with_nan_and_infinity(name, shape, wide_bias):
    epilogue = Epilogue(True, True, Activation(name, 0.3), wide_bias=wide_bias)
    problem = make_problem(**({"op": "fprop"} | SAME | shape), epilogue=epilogue)
    x, kernel, bias, residual = random_operands(problem)
    bias[:3] = np.nan, np.inf, -np.inf
    for plan in fused_plans(problem):
        assert_right(problem, plan, [x, (kernel / 8).astype(kernel.dtype), bias, residual])


def test_statistics_from_cudnns_epilogue():
    problem = make_problem("fprop", **SAME, epilogue=Epilogue(moments=True))
    assert_right(problem, fused_plans(problem)[0])


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("shape", [{"stride": 2, "channels": (3, 32)}, {"channels": (32, 32), "groups": 8}])
def test_rewrites_on_cudnn(op, shape):
    problem = make_problem(op, **(SAME | shape), search="exhaustive", implementation="cudnn")
    candidates = choice.candidates_of(problem)
    first_of_form = {plan.form: plan for plan in reversed(shortlisted(candidates))}
    rewritten = [form for form in forms.ranked(problem) if form and form in first_of_form][:3]
    assert rewritten
    for form in rewritten:
        assert_right(problem, candidates.built(first_of_form[form]))


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad", "wide"])
def test_matrix_products(op):
    problem = make_problem(op.replace("wide", "wgrad"), (20, 24), 1, channels=(24, 40), wide=op == "wide")
    candidates = choice.candidates_of(problem)
    assert_right(
        problem,
        candidates.built(next(p for p in shortlisted(candidates) if p.backend == "cudnn_matmul")),
    )


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
def test_unfolded_on_cudnn(op):
    problem = make_problem(op, (5, 6), 3, padding=(1, 1), channels=(256, 240))
    candidates = choice.candidates_of(problem)
    plan = next(plan for plan in shortlisted(candidates) if plan.form == (Unfold(),))
    assert plan.backend == "cudnn_matmul"
    assert op != "wgrad" or plan == shortlisted(candidates)[0]
    assert_right(problem, candidates.built(plan))


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("size", [(19,), (9, 12), (4, 5, 6)])
def test_channels_first_on_cudnn(op, size):
    problem = make_problem(op, size, 3, padding=(1, 1), channels=(96, 80), groups=2)
    candidates = choice.candidates_of(problem)
    plans = candidates.precompiled(candidates.configured(Plan("cudnn_channels_first")))
    assert_right(problem, next(filter(None, map(candidates.built, plans))))


@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("types", [{"dtype": "float32", "precision": "highest"}, {"dtype": "float16"}])
@pytest.mark.parametrize("groups", [1, 8])
def test_every_engine_is_right_with_unequal_padding(op, types, groups):
    problem = make_problem(
        op, (6, 4), 3, stride=2, padding=(0, 1), batch=3, groups=groups, implementation="cudnn", **types
    )
    candidates = choice.candidates_of(problem)
    plans = candidates.precompiled(candidates.configured(Plan("cudnn")))
    engines = {plan.configuration.partition("_")[0]: plan for plan in plans}
    for plan in [choice.choose(problem).plan, *filter(None, map(candidates.built, engines.values()))]:
        assert_right(problem, plan)


def test_narrow_pixels_side_by_side_on_our_kernel():
    if hardware.gpu().architecture != 90:
        pytest.skip("needs another GPU")
    epilogue = Epilogue(bias=True, residual=True, scale=True, activation=Activation("silu"))
    problem = make_problem("fprop", (9, 12), 1, channels=(16, 96), epilogue=epilogue)
    (form,) = forms.filling_a_tile(problem)
    assert_right(problem, Plan("cuda", form, configuration="tile128"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_tap_by_tap_on_cudnn(dtype):
    problem = make_problem("fprop", (5, 6), 3, padding=(1, 2), channels=(256, 240), dtype=dtype)
    candidates = choice.candidates_of(problem)
    assert_right(
        problem, candidates.built(next(p for p in shortlisted(candidates) if p.backend == "cudnn_taps"))
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_trials_tell_right_results_from_wrong_ones(dtype):
    problem = make_problem("fprop", **SAME, dtype=dtype)
    candidates = choice.candidates_of(problem)
    engines = trials.alone(
        problem, problem.pass_.twin, candidates.built, candidates.configured(Plan("cudnn"))[:2]
    )
    whole = trials.whole(problem, problem.pass_.twin, [engines[0].plan, Plan("xla")])
    other = make_problem("fprop", **SAME | {"padding": (2, 0)}, dtype=dtype)
    shifted = trials.whole(other, other.pass_.twin, [Plan("xla")])
    for first, second in engines, whole:
        assert 0.1 < first.digest().std() < 3
        np.testing.assert_allclose(first.digest(), second.digest(), atol=0.02)
        assert min(first.seconds(), second.seconds()) > 1e-6
    assert np.abs(shifted[0].digest() - whole[0].digest()).max() > 0.5


@pytest.mark.parametrize("search", ["auto", "exhaustive"])
def test_a_search_finds_a_right_plan_and_remembers_it(search, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jax_cudnn_conv")
    problem = make_problem(**TIMED, search=search, cache_dir=tmp_path)
    plan, reason = choice.choose(problem)
    assert reason == "timed"
    assert "rejected" not in caplog.text
    assert_right(problem, plan)
    choice.forget_choices()
    assert choice.choose(problem) == (plan, "timed, from the cache")


@pytest.mark.ampere
@pytest.mark.parametrize("op", ["dgrad", "wgrad"])
def test_a_search_for_a_wide_result_keeps_the_accumulators_digits(op, tmp_path, caplog):
    problem = make_problem(op, **UPSAMPLING, cache_dir=tmp_path)
    plan, reason = choice.choose(problem)
    assert reason == "timed"
    assert "rejected" not in caplog.text
    operands = random_operands(problem)
    (got,) = jax.jit(plan.runner(problem))(*operands)
    (want,) = jax.jit(problem.pass_.twin)(*jax.device_put(operands, jax.devices("cpu")[0]))
    np.testing.assert_allclose(got, want, atol=2**-13 * np.abs(want).max())


def test_a_plan_whose_engine_is_gone_gets_a_substitute():
    problem = make_problem("fprop", **SAME)
    assert_right(
        problem, dataclasses.replace(choice.choose(problem).plan, configuration="eng9999", workspace=2**24)
    )


def test_a_failure_in_cudnn_is_an_exception():
    problem = make_problem("fprop", **SAME, blocked_engines=range(200))
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuDNN could not build any engine"):
        jax.block_until_ready(jax.jit(Plan("cudnn").runner(problem))(*random_operands(problem)))


def test_a_workspace_limit_of_zero():
    def step(x, kernel):
        return jax.value_and_grad(lambda *a: (jcc.conv_batch_norm(*a, padding=1)[0] ** 3).sum(), (0, 1))(
            x, kernel
        )

    operands = random_operands(make_problem("fprop", **SAME, dtype="float32"))
    with jax.default_matmul_precision("highest"):
        want = jax.jit(step)(*operands)[1]
        with jcc.options(workspace_limit_mb=0):
            assert {row.workspace for row in jcc.explain(step, *operands).rows} == {0}
            got = jax.jit(step)(*operands)[1]
    for ours, unlimited in zip(got, want):
        np.testing.assert_allclose(ours, unlimited, atol=1e-4 * np.abs(unlimited).max())


@pytest.mark.parametrize("search", ["heuristic", "auto"])
def test_a_very_long_sum_keeps_its_digits(search):
    """Its terms have one sign, so a single accumulator would drift."""
    x = jax.random.uniform(jax.random.key(0), (100, 530, 1430, 1))
    dy = jax.random.uniform(jax.random.key(1), (100, 501, 1401, 1))
    with jcc.options(search=search):
        gradient = jax.jit(jax.grad(lambda w, x, dy: (jcc.conv(x, w, precision="highest") * dy).sum()))
        dw = gradient(np.zeros((30, 30, 1, 1), np.float32), x, dy)
    for row, column in [(0, 0), (7, 29)]:
        terms = (x[:, row : row + 501, column : column + 1401] * dy).sum(2)
        np.testing.assert_allclose(dw[row, column, 0, 0], np.sum(np.float64(terms)), rtol=1e-4)
