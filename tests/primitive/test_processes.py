"""A distributed job on loopback, and JAX's persistent cache."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import reference
from support.processes import join_job, run_job, run_processes
from support.programs import assert_trees_close, on_cpu, random, with_gradients

import jax_cudnn_conv as jcc

X, W, SCALE, BIAS = random(8, 8, 5, 8), random(3, 3, 8, 8) / 8, 1 + random(8) / 8, random(8, seed=1)


# Each with the dimension that it splits.
STYLES = [("auto", 0), ("explicit", 0), ("shard_map", 0), ("auto", 1), ("explicit", 1)]


def sharded_arguments(kind, dim=0):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (kind,))
    return mesh, [
        jax.make_array_from_callback(
            a.shape, NamedSharding(mesh, P(*[None] * dim, "data") if a is X else P()), a.__getitem__
        )
        for a in (X, W, SCALE, BIAS)
    ]


def distributed_process(port, index):
    join_job(port, index)
    norm = reference.BatchNorm(reference.conv(X, W, padding=1), SCALE, BIAS)
    dz, dscale, dbias = map(norm.gradients(np.cos(norm.y)).get, ("x", "scale", "bias"))
    dx = reference.conv_backward_data(dz, W, X.shape, padding=1)
    dw = reference.conv_backward_filter(X, dz, W.shape, padding=1)
    expected = norm.y, norm.mean, norm.var, dx, dw, dscale, dbias
    layer, rows = partial(jcc.conv_batch_norm, padding=1), {}
    for style, dim in STYLES:
        mesh, args = sharded_arguments(AxisType.Explicit if style == "explicit" else AxisType.Auto, dim)
        step = with_gradients(layer)
        if style == "shard_map":
            specs = (P("data"), P(), P(), P())
            step = with_gradients(partial(layer, axis_name="data"))
            step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(specs[:3], specs))
        results = jax.jit(step)(*args)
        for got, want in zip(jax.tree.leaves(results), expected, strict=True):
            for shard in got.addressable_shards:
                assert_trees_close(shard.data, np.float32(want)[shard.index])
        rows[f"{style} {dim}"] = [shard.index[dim].start for shard in results[0][0].addressable_shards]
    return rows


@pytest.mark.slow
def test_two_distributed_processes_each_compute_their_rows():
    first, second = run_job(distributed_process)
    assert first == {f"{style} {dim}": [0, 2] for style, dim in STYLES}
    assert second == {name: [4, 6] for name in first}


# All have the same operands and result, so only what the partitioner's callback holds tells them apart.
PROBLEMS = {
    "plain": ({"padding": 1}, {}),
    "padding": ({"padding": [(2, 0), (1, 1)]}, {}),
    "dilation": ({"padding": 2, "dilation": 2}, {}),
    "activation": ({"padding": 1, "activation": "leaky_relu"}, {}),
    "slope": ({"padding": 1, "activation": "leaky_relu", "alpha": 0.5}, {}),
    "precision": ({"padding": 1, "precision": "highest"}, {}),
    "deterministic": ({"padding": 1}, {"deterministic": True}),
    "implementation": ({"padding": 1}, {"implementation": "xla"}),
    "search": ({"padding": 1}, {"search": "heuristic"}),
    "workspace": ({"padding": 1}, {"workspace_limit_mb": 1}),
    "blocked": ({"padding": 1}, {"blocked_engines": [1]}),
}


def caching_process(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    events, report = [], {}
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    _, (x, w, *_) = sharded_arguments(AxisType.Auto)
    for name, (keywords, options) in PROBLEMS.items():
        events.clear()
        with jcc.options(**options):
            y = jax.jit(partial(jcc.conv, **keywords))(x, w)
        report[name] = {"hit": "/jax/compilation_cache/cache_hits" in events, "y": np.asarray(y).tolist()}
    return report


@pytest.mark.slow
def test_persistent_cache_hits_under_automatic_sharding_and_never_across_problems(tmp_path):
    (first,), (second,) = (run_processes(caching_process, [str(tmp_path)]) for _ in range(2))
    for name in PROBLEMS:
        assert (first[name]["hit"], second[name]["hit"]) == (False, True), name
        assert second[name]["y"] == first[name]["y"]
    for name in ("padding", "slope"):
        assert_trees_close(
            np.float32(second[name]["y"]), on_cpu(partial(jcc.conv, **PROBLEMS[name][0]), X, W)
        )
