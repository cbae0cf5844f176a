"""The record of a GPU, and planning for one by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.machine import FLOAT32
from support.planning import make_problem
from support.programs import call_names, cuda_text

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import hardware
from jax_cudnn_conv._base.gpus import NAMED, describe
from jax_cudnn_conv._base.options import current_options
from jax_cudnn_conv._tuning import cost, outlook, pace, trials

NARROW = {"size": (64, 64), "kernel": 3, "padding": (1, 1), "channels": (32, 32), "batch": 64}


def layer(x, kernel):
    return jcc.conv(x, kernel, padding=1)


@pytest.mark.parametrize("name", NAMED)
def test_explain_and_lowering_plan_for_a_named_gpu(name):
    """On a B200 cuDNN has faster instructions, so our kernel must win a timing."""
    narrower = make_problem("fprop", **NARROW | {"channels": (16, 16), "dtype": "float16"}).operands
    with jcc.options(gpu=name):
        (row,) = jcc.explain(layer, *narrower).rows
        calls = call_names(cuda_text(layer, *narrower))
    assert (row.route == "cuda") == (calls == ["dense_fprop"]) == (name not in ("T4", "B200"))


def test_the_name_is_part_of_jits_key():
    seen = []
    traced = jax.jit(lambda x: seen.append(current_options().gpu) or x)
    for name in ("a100", "rtx4090", "A100"):
        with jcc.options(gpu=name):
            traced(0)
    assert seen == [NAMED["A100"], NAMED["RTX 4090"]]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"gpu must be.*'A100'.*got 'TPU'"), jcc.options(gpu="TPU"):
        pass


def test_a_program_for_a_named_gpu_runs_on_a_cpu():
    x, kernel = np.ones((1, 4, 4, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)
    with jcc.options(gpu="H100"), jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(layer)(x, kernel)[0, 1, 1, 0] == 72


def test_an_h200_is_planned_for_as_an_h100():
    for shape in (FLOAT32, NARROW | {"op": "dgrad"}):
        assert len({cost.estimate(make_problem(**shape, gpu=name)) for name in ("H100", "H200")}) == 1
    for name in ("H100", "H200"):
        with jcc.options(gpu=name):
            images = (jax.ShapeDtypeStruct((size,), jnp.bfloat16) for size in (2**21 - 1, 2**21))
            assert [outlook.outgrows_cache(current_options(), image) for image in images] == [False, True]


@pytest.mark.parametrize("name", ["T4", "L4", "H100", "B200"])
@pytest.mark.usefixtures("cudnn_alone")
def test_a_winner_at_its_gpus_own_speed_ends_the_search(machine, name):
    machine.gpu = dataclasses.replace(NAMED[name], cudnn=91900)
    machine.compiled_at_runtime = {"eng1_k2=0"}
    shape = FLOAT32 | {"batch": 4}
    seconds = cost.estimate(make_problem(**shape))
    assert (seconds > 3 * cost.estimate(make_problem(**shape, gpu="H100"))) == (name in ("T4", "L4"))
    machine.seconds = lambda plan: seconds
    machine.choose(shape)
    assert {plan.configuration for plan in machine.timed} == {"eng2"}


SLICE = describe("NVIDIA H100 MIG 1g.10gb", 90, 16, 227 * 2**10, 6 * 2**20, 0.42e12, 1.98e9)


@pytest.mark.parametrize("gpu", [SLICE, NAMED["T4"], NAMED["L4"]], ids=lambda gpu: gpu.model)
@pytest.mark.usefixtures("cudnn_alone")
def test_a_gpu_that_falls_short_of_its_record_is_measured_once_and_opens_no_more_stages(
    machine, monkeypatch, gpu
):
    machine.gpu = dataclasses.replace(gpu, cudnn=91900)
    machine.compiled_at_runtime = {"eng1_k2=0"}
    measured, alone = [], trials.alone

    def at_a_third_of_the_speed(problem, *arguments):
        measured.append(problem.dtype == "float16")
        machine.seconds = lambda plan: 3 * cost.estimate(problem, at_best=measured[-1])
        return alone(problem, *arguments)

    monkeypatch.setattr(trials, "alone", at_a_third_of_the_speed)
    for batch in (4, 5):
        pace._known.clear()
        machine.choose(FLOAT32 | {"batch": batch})
        assert {plan.configuration for plan in machine.timed} == {"eng2"}
    assert sum(measured) == 2


@pytest.mark.parametrize("stored", ["", "{}x", "3", '["a", 1]', "[1, 2, 3]"])
def test_a_damaged_measurement_is_taken_again(machine, stored):
    problem = make_problem(**FLOAT32, cache_dir=machine.folder)
    machine.seconds = lambda plan: 1e-3
    pace._known.clear()
    slowdown = pace.slowdown(problem)
    (path,) = machine.folder.glob("gpus/*")
    path.write_text(stored)
    pace._known.clear()
    assert pace.slowdown(problem) == slowdown > 4


def test_a_measurement_beside_another_process_is_not_believed(machine):
    machine.seconds, machine.is_shared = lambda plan: 1e-3, True
    pace._known.clear()
    assert pace.slowdown(make_problem(**FLOAT32, cache_dir=machine.folder)) == 1
    assert not list(machine.folder.glob("gpus/*"))


@pytest.mark.parametrize("gpu", [SLICE, NAMED["A100"], NAMED["L4"], NAMED["B200"]], ids=lambda gpu: gpu.model)
@pytest.mark.parametrize("op", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("winner", ["cuda", "cudnn"])
def test_on_an_untried_gpu_a_timing_decides_between_our_kernels_and_cudnn(machine, gpu, op, winner):
    machine.gpu = dataclasses.replace(gpu, cudnn=91900)
    machine.seconds = lambda plan: 1e-5 if plan.backend == winner else 1e-3
    assert machine.choose(NARROW | {"op": op}).plan.backend == winner


@pytest.mark.parametrize(
    ("changes", "takes"),
    [
        ({"gpu": "H100"}, True),
        ({"gpu": "A100"}, True),
        ({"gpu": "T4"}, False),
        ({"gpu": "H100", "channels": (3, 32)}, False),
        ({"gpu": "H100", "batch": 0}, False),
        ({"gpu": "H100", "implementation": "cudnn"}, False),
        ({"gpu": "T4", "groups": 32}, True),
    ],
)
def test_a_strategy_can_ask_whether_a_kernel_takes_a_pass(changes, takes):
    problem = make_problem("fprop", **NARROW | changes)
    assert outlook.has_kernel(problem.pass_, *problem.operands) == takes


@pytest.mark.gpu
def test_the_driver_describes_the_gpu_as_the_table_does(pytestconfig):
    if pytestconfig.getoption("--simulate"):
        pytest.skip("needs the GPU's own record")
    gpu = hardware.gpu()
    assert gpu.sms == jax.devices()[0].core_count
    (listed,) = [named for named in NAMED.values() if named.model == gpu.model] or [None]
    if listed is None:
        pytest.skip("needs a GPU of the table")
    assert (gpu.architecture, gpu.shared_memory) == (listed.architecture, listed.shared_memory)
    np.testing.assert_allclose(
        [gpu.bandwidth, gpu.clock, *gpu.flops], [listed.bandwidth, listed.clock, *listed.flops], rtol=0.02
    )
    assert 0.8 < gpu.l2_cache / listed.l2_cache < 1.25


@pytest.mark.gpu
def test_the_gpu_can_be_measured():
    """Other tests share it, so only a wide range can be asked for."""
    assert all(0.2 < slowness < 1000 for slowness in pace._measured(hardware.gpu()))
