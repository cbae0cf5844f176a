"""Meshes of CPU devices, and what a program for several devices does."""

import math
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_cudnn_conv._tuning import dispatch


@pytest.fixture(autouse=True)
def cpu_by_default():
    """In force in every module that imports it, as a machine with a GPU has only one."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def record_each_pass(monkeypatch, describe):
    """A list that gets `describe` of the first operand of each pass that is lowered."""
    seen, decide = [], dispatch.decide

    def record(pass_, platform, *operands):
        seen.append(describe(operands[0]))
        return decide(pass_, platform, *operands)

    monkeypatch.setattr(dispatch, "decide", record)
    return seen


@pytest.fixture
def batches_run(monkeypatch):
    """The batch size of each pass lowered. XLA can split a twin unaided, so its HLO alone proves nothing."""
    return record_each_pass(monkeypatch, lambda operand: operand.shape[0])


@pytest.fixture
def shards_run(monkeypatch):
    """The shape of each pass's first operand."""
    return record_each_pass(monkeypatch, lambda operand: operand.shape)


def make_mesh(style, **sizes):
    sizes = sizes or {"data": 8}
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def place(mesh, arrays, specs):
    return [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs)]


def assert_gathers_no_activations(compiled):
    """Only sums cross devices, and none over an array that has the tests' image size, 6 by 5 or 8 by 8."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    collectives = re.findall(rf"= (.*) ({kinds})[\w-]*\(", compiled.as_text())
    assert {kind for _, kind in collectives} == {"all-reduce"}
    assert not any(re.search(r"\[\d+,(6,5|8,8),", shapes) for shapes, _ in collectives)


def bytes_moved(compiled, kind):
    """By one kind of collective, as one device receives them."""
    results = re.findall(rf"= (.*) {kind}(?:-done)?\(", compiled.as_text())
    arrays = re.findall(r"[a-z](\d+)\[([\d,]*)\]", " ".join(results))
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def gathered_bytes(compiled):
    return bytes_moved(compiled, "all-gather") + bytes_moved(compiled, "all-to-all")
