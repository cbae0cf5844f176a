"""The entries in format_1/ were written by version 0.1.0 on an H100. Users have such files."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from support.machine import H100

from jax_cudnn_conv._rewrites.channels import MergeGroups
from jax_cudnn_conv._rewrites.pixel_blocks import PixelBlocks
from jax_cudnn_conv._tuning.plan import Plan

ENTRIES = {
    "stem": (
        {
            "op": "fprop",
            "size": (96, 96),
            "kernel": 7,
            "stride": 2,
            "padding": (3, 3),
            "channels": (3, 64),
            "batch": 64,
        },
        Plan("cudnn", (PixelBlocks((2, 8), (1, 4)),), True, "eng62_k2=0_k13=1_k18=0_k25=1_k27=8_k28=1", 131),
    ),
    "product": (
        {"op": "wgrad", "size": (28, 28), "kernel": 1, "channels": (128, 256), "batch": 32},
        Plan("cudnn_matmul", (), True, "eng0_k24=2", 33554688),
    ),
    "grouped": (
        {
            "op": "dgrad",
            "size": (28, 28),
            "kernel": 3,
            "padding": (1, 1),
            "channels": (64, 64),
            "groups": 16,
            "batch": 32,
        },
        Plan("cudnn", (MergeGroups(16),), True, "eng67_k2=1_k13=0_k18=0_k25=0_k27=7_k28=1", 0),
    ),
}
CLIFF = {
    "op": "fprop",
    "size": (512,),
    "kernel": 7,
    "dilation": 5,
    "padding": (15, 15),
    "channels": (256, 256),
}


@pytest.fixture
def upgraded(machine):
    shutil.copytree(Path(__file__).with_name("format_1"), machine.folder)
    machine.gpu = dataclasses.replace(H100, model="NVIDIA H100 80GB HBM3")
    machine.engines |= {plan.configuration: (0, 1e-3, "tensor_core") for _, plan in ENTRIES.values()}
    return machine


@pytest.mark.parametrize("name", ENTRIES)
def test_an_entry_gives_its_plan_without_a_warning(upgraded, name, caplog):
    problem, plan = ENTRIES[name]
    assert upgraded.choose(problem) == (plan, "timed, from the cache")
    assert not (upgraded.timed or caplog.records)


def test_an_entry_that_holds_a_cliff_competes_in_a_new_search(upgraded, caplog):
    upgraded.engines["eng0"] = (0, 0.0307, None)
    assert upgraded.choose(CLIFF, batch=32).plan.configuration == "eng2"
    assert Plan("cudnn", configuration="eng0") in upgraded.timed
    assert not caplog.records


def test_every_route_and_rewrite_keeps_its_name():
    names = ["as_fprop", "explicit_padding", "pad_channels", "repeat_channels", "unfold"]
    rewrites = [*({"name": name} for name in names), {"name": "merge_groups", "count": 4}]
    for route in ("cudnn", "cudnn_matmul", "cudnn_taps"):
        stored = {"route": route, "rewrites": rewrites, "fused": True, "engine": "eng0", "workspace": 0}
        assert Plan.from_json(stored).to_json() == stored
