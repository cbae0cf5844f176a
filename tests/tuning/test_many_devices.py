"""Plans in a distributed job, and on the devices that a program names."""

import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P
from support.machine import FLOAT32, Machine
from support.meshes import make_mesh, place, record_each_pass
from support.planning import TIMED, make_problem
from support.processes import join_job, run_job, run_processes
from support.programs import with_gradients

import jax_cudnn_conv as jcc
from jax_cudnn_conv._backends import hardware, native
from jax_cudnn_conv._backends.cudnn import engines
from jax_cudnn_conv._base import jax_internals
from jax_cudnn_conv._tuning import cache, choice

X, W = np.ones((8, 8, 8, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)


def process_with_a_favourite(port, index, folder):
    """Each process has a cache of its own, and finds another engine the fastest."""
    machine, report = Machine(pytest.MonkeyPatch(), Path(folder, str(index))), {}
    favourite = ["eng2", "eng1_k2=0"][index]

    def seconds(plan):
        return 1e-5 if plan.configuration == favourite else 1e-4

    def choose(name, batch):
        plan, reason = machine.choose(batch=batch)
        entry = cache.load(
            make_problem(**FLOAT32 | {"batch": batch, "cache_dir": machine.folder}), machine.gpu
        )
        assert entry.plan == plan
        report[name] = [plan.configuration, reason, bool(machine.timed)]

    machine.seconds = seconds
    machine.choose(batch=64)
    join_job(port, index)
    jax.devices()
    store = jax_internals.job_store()

    def stalled(plan):
        store.key_value_set("searching", "", allow_overwrite=True)
        store.blocking_key_value_get("done", 60_000)
        return seconds(plan)

    if index == 0:
        store.blocking_key_value_get("searching", 60_000)
        choose("race", 65)
        choose("caches differ", 64)
        store.key_value_set("done", "")
    else:
        machine.seconds = stalled
        choose("race", 65)
        choose("caches differ", 64)
        choose("alone", 66)
    return report


def test_the_first_process_to_choose_decides_and_waits_for_nobody(tmp_path):
    first, second = run_job(process_with_a_favourite, str(tmp_path))
    assert first == {
        "race": ["eng2", "timed", True],
        "caches differ": ["eng2", "timed, from the cache", False],
    }
    assert second == {
        "race": ["eng2", "timed, by process 0", True],
        "caches differ": ["eng2", "timed, from the cache, by process 0", False],
        "alone": ["eng1_k2=0", "timed", True],
    }


@pytest.fixture
def planned_on(monkeypatch):
    """The CPU devices pass for this process's GPUs. Collects the numbers of those of each decision."""

    def devices(_):
        with hardware.threads(1) as pool:  # As a search does.
            return tuple(device.id for device in pool.submit(hardware.cuda_devices).result())

    monkeypatch.setattr(hardware, "_local_devices", lambda: jax.devices("cpu"))
    jax.clear_caches()
    return record_each_pass(monkeypatch, devices)


def test_plans_are_made_on_the_default_device_or_on_the_operands(planned_on):
    with jax.default_device(jax.devices("cpu")[3]):
        jax.jit(jcc.conv)(X, W)
    jax.jit(jcc.conv)(jax.device_put(X, jax.devices("cpu")[5]), W)
    assert set(planned_on) == {(3,), (5,)}


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
def test_plans_are_made_on_the_devices_of_the_mesh(style, planned_on):
    mesh = make_mesh(style, data=2)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[4:6], mesh.axis_names, mesh.axis_types)
    conv = jcc.conv
    if style == "shard_map":
        conv = jax.shard_map(conv, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    jax.jit(conv)(*place(mesh, (X, W), (P("data"), P())))
    assert set(planned_on) == {(4, 5)}


def test_a_plan_is_built_ahead_on_all_of_a_programs_gpus_at_once(monkeypatch):

    built, together = [], threading.Barrier(4, timeout=30)

    class Extension:
        def build_plan(self, ordinal, *_):
            built.append(ordinal)
            together.wait()

    devices = [type("Gpu", (), {"local_hardware_id": i})() for i in range(5)]
    monkeypatch.setattr(hardware, "_local_devices", lambda: devices[:4])
    monkeypatch.setattr(native, "_extension", Extension())
    with hardware.planning_for(devices[1:]):
        engines.build_ahead("graph", "eng1", 0)
    together.wait()
    assert sorted(built) == [1, 2, 3]


def tuning_process(port, index, folder):
    join_job(port, index)
    plan, reason = choice.choose(make_problem(**TIMED, cache_dir=Path(folder, str(index))))
    return plan.to_json(), reason


@pytest.mark.gpu
def test_two_processes_agree_on_a_timed_plan(tmp_path):
    (first, reason), (second, _) = run_job(tuning_process, str(tmp_path), settings={})
    assert first == second
    assert reason.startswith("timed")


def compiling_process():
    jax.config.update("jax_mock_gpu_topology", "1x2x1")
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    x, w = (
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))
        for array, spec in ((X, P(None, "rows")), (W, P()))
    )
    return jax.jit(with_gradients(lambda x, w: jcc.conv(x, w, padding=1))).lower(x, w).compile().as_text()


@pytest.mark.gpu
def test_a_split_image_compiles_to_native_calls_for_a_mock_mesh():
    (text,) = run_processes(compiling_process, [], settings={"XLA_FLAGS": "--xla_gpu_shard_autotuning=false"})
    assert text.count('custom_call_target="jcc_') >= 3
    assert "collective-permute" in text and "all-gather" not in text
