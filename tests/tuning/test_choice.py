"""Which plan a problem gets, and what the cache remembers, against a stand-in for cuDNN and the GPU."""

import concurrent.futures
import dataclasses
import logging
import re

import jax
import pytest
from support.machine import FLOAT32, H100
from support.planning import UPSAMPLING, make_problem

import jax_cudnn_conv as jcc
from jax_cudnn_conv._base.options import Options
from jax_cudnn_conv._passes.activations import Activation
from jax_cudnn_conv._passes.conv import Epilogue
from jax_cudnn_conv._passes.gram_backward import GramBackward
from jax_cudnn_conv._passes.joined.prologue import PrologueFprop
from jax_cudnn_conv._passes.problem import sized
from jax_cudnn_conv._rewrites.pixel_blocks import PixelBlocks
from jax_cudnn_conv._rewrites.unfold import Unfold
from jax_cudnn_conv._tuning import cache
from jax_cudnn_conv._tuning.plan import Plan

STEM = {"op": "fprop", "size": (96, 96), "kernel": 7, "stride": 2, "padding": (3, 3), "channels": (3, 64)}
WRONG_RANK = '{"name": "pixel_blocks", "inputs": %s, "outputs": %s}'
RELU = Epilogue(bias=True, activation=Activation("relu"))


@pytest.mark.usefixtures("cudnn_alone")
def test_the_heuristic_times_nothing_and_takes_the_first_engine_with_tensor_cores(machine):
    assert machine.choose(search="heuristic").plan == Plan("cudnn", configuration="eng2", workspace=2**22)
    assert not machine.timed


def test_auto_times_a_few_and_exhaustive_times_xla_too(machine, caplog):
    caplog.set_level(logging.INFO, "jax_cudnn_conv")
    assert machine.choose().plan.configuration == "eng2"
    assert "Tuned wgrad" in caplog.text
    few = set(machine.timed)
    machine.seconds = lambda plan: 1e-6 if plan.backend == "xla" else 1e-4
    assert machine.choose(search="exhaustive").plan == Plan("xla")
    assert few < set(machine.timed)
    assert "eng3" not in {plan.configuration for plan in machine.timed}


TINY = {"size": (12, 12), "batch": 1, "channels": (64, 64)}


@pytest.mark.parametrize("change", [TINY, TINY | {"padding": (-1, 0)}, {"kernel": 1, "batch": 256}])
def test_auto_leaves_tiny_problems_and_large_matrix_products_untimed(machine, change):
    machine.choose(FLOAT32 | change)
    assert not machine.timed


def test_only_the_winners_plan_stays_built(machine):
    assert machine.choose().plan.configuration == "eng2"
    assert machine.forgotten == {"eng1_k2=0"}


def test_a_kernel_larger_than_the_data_is_tried_unfolded(machine):
    machine.seconds = lambda plan: 1e-5 if plan.backend == "cudnn_matmul" else 1e-4
    shape = {"op": "dgrad", "size": (7, 7), "kernel": 3, "channels": (128, 128)}
    assert machine.choose(shape, batch=1).plan.form == (Unfold(),)
    machine.seconds = lambda plan: 1e-5
    machine.choose(shape, batch=256)
    assert {plan.backend for plan in machine.timed} == {"cudnn"}


def test_such_an_fprop_is_tried_tap_by_tap_within_the_workspace_limit(machine):
    machine.seconds = lambda plan: 1e-5 if plan.backend == "cudnn_taps" else 1e-4
    shape = {"op": "fprop", "size": (7, 7), "kernel": 3, "channels": (256, 256), "batch": 1}
    assert machine.choose(shape).plan.backend == "cudnn_taps"
    assert machine.choose(shape).reason == "timed, from the cache"
    machine.choose(shape, workspace_limit_mb=0.1)
    assert "cudnn_taps" not in {plan.backend for plan in machine.timed}


@pytest.mark.parametrize("fastest", ["tile128", "mma"])
def test_our_kernels_are_searched_for_any_pass(machine, fastest):
    shapes = [(2**16, 256), (2**16, 64), (384, 64)]
    types = [
        *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes),
        jax.ShapeDtypeStruct((64,), "f4"),
    ]
    problem = sized(GramBackward(options=Options(cache_dir=machine.folder)), types)
    machine.seconds = lambda plan: 1e-5 if plan.configuration == fastest else 1e-4
    assert machine.afresh(problem) == (Plan("cuda", configuration=fastest), "timed")
    assert machine.afresh(problem).reason == "timed, from the cache"


@pytest.mark.parametrize(
    ("architecture", "backend"), [(90, "cuda"), (75, "cudnn"), (80, "cuda"), (100, "cuda")]
)
def test_our_kernels_compete_from_sm80_on(machine, architecture, backend):
    machine.gpu = dataclasses.replace(H100, architecture=architecture)
    machine.seconds = lambda plan: 1e-5 if plan.backend == "cuda" else 1e-4
    shape = {"op": "dgrad", "size": (56, 56), "kernel": 3, "channels": (64, 64), "batch": 256}
    assert machine.choose(shape, dtype="float16").plan.backend == backend


@pytest.mark.parametrize(("architecture", "is_apart"), [(90, False), (80, True), (100, True)])
def test_where_the_model_is_unchecked_a_timing_can_undo_a_fusion(machine, architecture, is_apart):
    machine.gpu = dataclasses.replace(H100, architecture=architecture)
    machine.seconds = lambda plan: 1e-3 if plan.backend == "cuda" else 1e-4
    conv = make_problem("fprop", (56, 56), 3, channels=(32, 32), batch=256, cache_dir=machine.folder)
    joined = PrologueFprop(conv=conv.pass_, prologue_activation=Activation("relu"), options=conv.options)
    assert (machine.afresh(sized(joined, conv.operands)).plan == Plan("xla")) == is_apart
    assert machine.afresh(conv).plan.backend == "cudnn"


@pytest.mark.parametrize(("seconds", "is_fused"), [(1e-5, True), (1e-3, False)])
def test_there_moments_in_an_epilogue_must_win_a_timing_too(machine, seconds, is_fused):
    machine.gpu = dataclasses.replace(H100, architecture=80)
    machine.seconds = lambda plan: seconds if plan.backend == "cuda" else 1e-4
    shape = {"op": "fprop", "size": (56, 56), "kernel": 3, "channels": (32, 32), "batch": 256}
    assert machine.choose(shape, epilogue=Epilogue(moments=True)).plan.fused == is_fused


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("fastest", ["cuda", "cudnn"])
def test_a_wide_result_is_timed_on_our_kernel_and_on_the_engine_of_the_rules(machine, architecture, fastest):
    machine.gpu = dataclasses.replace(H100, architecture=architecture)
    machine.seconds = lambda plan: 1e-5 if plan.backend == fastest else 1e-4
    assert machine.choose(UPSAMPLING | {"op": "dgrad"}).plan.backend == fastest
    assert len({plan for plan in machine.timed if plan.backend == "cudnn"}) == 1


def test_where_cudnn_has_no_engine_for_a_wide_result_xla_competes(machine):
    machine.seconds = lambda plan: 1e-5 if plan.backend == "xla" else 1e-4
    assert machine.choose(UPSAMPLING | {"op": "dgrad"}, blocked_engines=range(200)) == (Plan("xla"), "timed")


def test_narrow_pixels_are_offered_to_our_product_side_by_side(machine):
    machine.seconds = lambda plan: 1e-6 if plan.configuration == "tile128" and plan.form else 1e-4
    shape = {"op": "fprop", "size": (112, 112), "kernel": 1, "channels": (16, 96), "batch": 64}
    assert machine.choose(shape, epilogue=RELU).plan.form == (PixelBlocks((1, 4), (1, 4)),)


def test_rewrites_are_candidates(machine):
    machine.seconds = lambda plan: 1e-5 if plan.form else 1e-4
    assert isinstance(machine.choose(STEM, batch=64).plan.form[0], PixelBlocks)


def test_a_large_stride_is_tried_as_space_to_depth_though_the_model_prefers_none(machine):
    machine.choose(
        op="fprop", size=(128, 128), kernel=32, stride=16, padding=(8, 8), channels=(32, 128), batch=1
    )
    assert machine.timed[0].form == ()
    assert (PixelBlocks((16, 16), (1, 1)),) in {plan.form for plan in machine.timed}


@pytest.mark.parametrize(("kernel", "engines"), [(11, {"eng2", "eng4"}), (12, {"eng4"})])
def test_a_large_kernel_is_never_timed_on_engines_that_compile(machine, kernel, engines):
    machine.engines = {name: machine.engines[name] for name in ("eng2", "eng4")}
    machine.engines["eng4"], machine.compiled_at_runtime = (0, 9e-4, "tensor_core"), {"eng2"}
    machine.choose(kernel=kernel, batch=2, search="exhaustive", implementation="cudnn")
    assert {plan.configuration for plan in machine.timed} == engines


@pytest.mark.parametrize("fused", [True, False])
def test_an_epilogue_is_fused_only_if_that_is_faster(machine, fused):
    machine.seconds = lambda plan: 1e-5 if plan.fused == fused else 1e-4
    assert machine.choose(FLOAT32, op="fprop", epilogue=RELU).plan.fused == fused


@pytest.mark.parametrize("search", ["heuristic", "auto"])
@pytest.mark.parametrize(("limit", "engine"), [(4, "eng2"), (3.9, "eng4"), (0, "eng4")])
@pytest.mark.usefixtures("cudnn_alone")
def test_no_plan_exceeds_the_workspace_limit(machine, search, limit, engine):
    assert machine.choose(search=search, workspace_limit_mb=limit).plan.configuration == engine


@pytest.mark.usefixtures("cudnn_alone")
def test_no_timing_and_no_cache_decides_a_deterministic_plan(machine):
    machine.seconds = lambda plan: 1e-5 if plan.configuration == "eng1_k2=0" else 1e-3
    assert machine.choose().plan.configuration == "eng1_k2=0"
    assert machine.choose(deterministic=True).plan.configuration == "eng2"
    assert not machine.timed


def test_tensor_cores_follow_the_precision(machine):
    assert machine.choose().plan.configuration == "eng2"
    assert machine.choose(precision="highest").plan.configuration != "eng2"
    assert (
        machine.choose(dtype="bfloat16", precision="highest", search="exhaustive").plan.configuration
        == "eng2"
    )


def test_a_1x1_convolution_is_a_matrix_product_unless_that_could_use_tf32_unasked(machine):
    assert machine.choose(kernel=1, search="heuristic").plan.backend == "cudnn_matmul"
    assert machine.choose(kernel=1, search="heuristic", precision="highest").plan.backend == "cudnn"


def test_blocked_engines_are_never_used(machine):
    assert machine.choose(blocked_engines=["eng2", 1]).plan.configuration == "eng4"


def test_short_memory_falls_back_to_the_heuristic_and_is_not_remembered(machine, caplog):
    machine.memory_is_short = True
    assert machine.choose().reason == "by rule: memory is short"
    assert "memory is short" in caplog.text
    machine.memory_is_short = False
    assert machine.choose().reason == "timed"


@pytest.mark.usefixtures("cudnn_alone")
def test_without_an_engine_the_default_falls_back_and_cudnn_raises(machine, caplog):
    caplog.set_level(logging.INFO, "jax_cudnn_conv")
    machine.engines = {}
    assert machine.choose() == (Plan("xla"), "cuDNN has no engine: none today")
    assert "falls back to XLA" in caplog.text
    with pytest.raises(jcc.UnsupportedError, match=r"'cudnn' cannot run wgrad.*none today"):
        machine.choose(implementation="cudnn")


def test_a_second_process_times_nothing(machine):
    first = machine.choose(STEM, batch=64)
    assert machine.timed
    assert machine.choose(STEM, batch=64).plan == first.plan
    assert not machine.timed


@pytest.mark.parametrize(
    "change",
    [{"model": "A100"}, {"cudnn": 92000}, {"workspace_limit_mb": 512}, {"dtype": "float64"}, {"batch": 33}],
)
def test_what_matters_is_in_the_key(machine, change):
    machine.choose()
    if change.keys() & {"model", "cudnn"}:
        machine.gpu, change = dataclasses.replace(H100, **change), {}
    machine.choose(**change)
    assert machine.timed


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"rewrites": []', '"rewrites": [' + WRONG_RANK % ([2], [2]) + "]"),
        lambda text: text.replace(
            '"rewrites": []', '"rewrites": [' + WRONG_RANK % ([1, 1, 2], [1, 1, 2]) + "]"
        ),
        lambda text: text.replace('"format": 2', '"format": 99'),
        lambda text: text.replace('"route": "cudnn"', '"route": "magic"'),
        lambda text: text.replace('"rewrites": []', '"rewrites": [{"name": "magic"}]'),
        lambda text: re.sub(r'"workspace": \d+', '"workspace": -1', text),
    ],
)
def test_a_damaged_entry_costs_a_warning_and_is_replaced(machine, caplog, damage):
    machine.choose()
    (path,) = machine.folder.iterdir()
    path.write_text(damage(path.read_text()))
    assert machine.choose().plan.configuration == "eng2"
    assert "damaged" in caplog.text
    machine.choose()
    assert not machine.timed


def test_an_unwritable_cache_costs_one_warning(machine, caplog):
    machine.folder.write_text("a file, where the folder should be")
    assert [machine.choose(batch=n).plan.configuration for n in (32, 33)] == ["eng2", "eng2"]
    assert caplog.text.count("Cannot write the tuning cache") == len(caplog.records) == 1


def test_readers_never_see_half_an_entry(machine, caplog):
    problem = make_problem(**FLOAT32, cache_dir=machine.folder)
    plans = [Plan("cudnn", configuration="eng2" * n) for n in range(1, 200)]

    def write_then_read(plan):
        cache.store(problem, H100, cache.Entry(plan, 1.0, frozenset()))
        return cache.load(problem, H100).plan

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_then_read, plans)) <= set(plans)
    assert len(list(machine.folder.iterdir())) == 1
    assert not caplog.records


def test_a_wgrad_with_unequal_padding_gets_tensor_cores_or_a_rewrite(machine):
    shape = {"op": "wgrad", "size": (6, 4), "kernel": 3, "stride": 2, "padding": (0, 1), "dtype": "float32"}
    plan = machine.choose(shape, search="heuristic").plan
    assert (plan.form, plan.configuration) == ((), "eng2")
    assert machine.choose(shape, search="heuristic", precision="highest").plan.form
