"""The search looks further when its winner is far from the estimate, and knows when an entry is stale."""

import dataclasses
import json
import os
import time

import pytest
from support.machine import FLOAT32, H100
from support.planning import make_problem

from jax_cudnn_conv._rewrites.space import AsColumn, PhasesToBatch
from jax_cudnn_conv._tuning import cost
from jax_cudnn_conv._tuning.plan import Plan

VOCODER = {
    "op": "fprop",
    "size": (512,),
    "kernel": 7,
    "dilation": 5,
    "padding": (15, 15),
    "channels": (256, 256),
    "batch": 32,
}
GOOD, CLIFF = cost.estimate(make_problem(**VOCODER)), 0.03


def test_a_good_winner_ends_the_search(machine):
    machine.compiled_at_runtime = {"eng1_k2=0"}
    machine.seconds = lambda plan: GOOD
    machine.choose(VOCODER)
    assert {plan.configuration for plan in machine.timed if plan.backend != "cuda"} == {"eng2"}
    assert all(AsColumn() not in plan.form for plan in machine.timed)


@pytest.mark.parametrize(
    "is_fast",
    [
        lambda plan: plan.configuration == "eng1_k2=0",
        lambda plan: AsColumn() in plan.form,
        lambda plan: PhasesToBatch() in plan.form,
        lambda plan: plan.backend == "cudnn_matmul",
        lambda plan: plan.backend == "xla",
    ],
    ids=["compiled at run time", "other axis", "dilation in the batch", "matrix product", "xla"],
)
def test_a_bad_winner_widens_it(machine, is_fast):
    machine.compiled_at_runtime = {"eng1_k2=0"}
    machine.seconds = lambda plan: GOOD if is_fast(plan) else CLIFF
    assert is_fast(machine.choose(VOCODER).plan)
    assert machine.choose(VOCODER).reason == "timed, from the cache"


def test_groups_are_tried_channels_first(machine):
    machine.seconds = lambda plan: 1e-6 if plan.backend == "cudnn_channels_first" else CLIFF
    speech = {"op": "wgrad", "size": (244,), "kernel": 19, "channels": (768, 768), "groups": 16, "batch": 32}
    assert machine.choose(speech).plan.backend == "cudnn_channels_first"


def test_a_large_product_is_timed_if_its_channels_are_not_aligned(machine):
    machine.seconds = lambda plan: 1e-5 if plan.form else 1e-3
    assert machine.choose(FLOAT32, kernel=1, channels=(512, 150)).plan.form


@pytest.mark.parametrize(("channels", "summed"), [((128, 1), True), ((1, 128), True), ((128, 2), False)])
def test_a_product_with_one_channel_is_tried_as_sums(machine, channels, summed):
    machine.seconds = lambda plan: 1e-6 if plan.backend == "xla_sums" else 1e-5
    assert (machine.choose(FLOAT32, kernel=1, channels=channels).plan.backend == "xla_sums") == summed


@pytest.mark.parametrize(("outs", "summed"), [(1, True), (2, True), (3, False)])
def test_a_thin_heads_gradient_is_elementwise_without_a_timing(machine, outs, summed):
    plan = machine.choose(FLOAT32, op="dgrad", kernel=1, channels=(128, outs)).plan
    assert (plan.backend == "xla_sums", not machine.timed) == (summed, summed)


def test_the_rules_avoid_a_form_without_tensor_cores(machine):
    machine.takes = lambda graph, engine: engine != "eng2" or "1 5" not in graph.splitlines()[-1]
    assert machine.choose(VOCODER, search="heuristic").plan.form == (PhasesToBatch(),)


def test_the_plain_form_is_timed_however_bad_its_estimate(machine):
    machine.seconds = lambda plan: 1e-4 if plan.form else 1e-6
    stem = {"op": "fprop", "size": (224, 224), "kernel": 7, "channels": (1, 3), "batch": 64}
    assert machine.choose(stem).plan.form == ()


def test_a_disturbed_timing_is_repeated_later_on_a_quiet_gpu(machine):
    machine.is_shared = True
    machine.choose()
    machine.is_shared = False
    assert machine.choose().reason == "timed, from the cache"

    (path,) = machine.folder.iterdir()
    os.utime(path, (time.time() - 3600,) * 2)
    machine.is_shared = True
    assert machine.choose().reason == "timed, from the cache"
    machine.is_shared = False
    assert machine.choose().reason == "timed"
    os.utime(path, (time.time() - 3600,) * 2)
    assert machine.choose().reason == "timed, from the cache"


def test_a_candidate_that_an_entry_never_met_gets_its_turn(machine, caplog):
    machine.choose()
    (path,) = machine.folder.iterdir()
    entry = json.loads(path.read_text())
    path.write_text(json.dumps(entry | {"beaten": entry["beaten"][1:]}))
    assert machine.choose().reason == "timed"
    assert not caplog.records


def test_an_entry_of_format_1_cannot_bring_back_a_faulty_engine(machine):
    volume = FLOAT32 | {"op": "dgrad", "size": (32, 32, 32), "batch": 2, "stride": 2}
    machine.gpu, machine.engines["eng23"] = dataclasses.replace(H100, cudnn=92000), (0, 1e-6, "tensor_core")
    machine.choose(volume)
    (path,) = machine.folder.glob("*.json")
    plan = Plan("cudnn", configuration="eng23").to_json()
    entry = {"format": 1, "key": json.loads(path.read_text())["key"], "plan": plan, "microseconds": 1}
    path.write_text(json.dumps(entry))
    assert machine.choose(volume).plan.configuration == "eng2"
