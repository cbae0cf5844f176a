"""Batch norm across the devices of shard_map and pmap, and across the members of vmap."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import reference
from support.meshes import cpu_by_default, make_mesh  # noqa: F401
from support.programs import (
    assert_trees_close,
    call_names,
    cuda_text,
    no_tf32,  # noqa: F401
    on_cpu,
    plain_batch_norm,
    random,
    with_gradients,
)

import jax_cudnn_conv as jcc

DATA = P("data")
GROUPS = [[0, 2, 5], [1, 3, 4, 6, 7]]
# Each device has two samples, around a mean of its own. The mask leaves unequal counts, and device 1 none.
X = random(8, 2, 3, 4) + np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1)
MASK = (random(8, 2, 3, 1) > -0.5) & (np.arange(8) != 1).reshape(8, 1, 1, 1)
SCALE, BIAS = np.float32([1, -1, 0.5, 2]), random(4)


def device_step(x, scale, bias, mask, axis_name="data", **keywords):
    norm = partial(
        jcc.batch_norm, mask=mask, activation="leaky_relu", alpha=0.5, axis_name=axis_name, **keywords
    )
    return with_gradients(norm)(x, scale, bias)


def expected_step(mask, groups):
    """y, mean, variance and dx for each device, and the parameters' gradients summed over all of them."""
    y, dx, mean, var = np.zeros_like(X), np.zeros_like(X), *np.zeros((2, 8, 4), np.float32)
    dscale, dbias = np.zeros((2, 4), np.float32)
    for group in groups or [list(range(8))]:
        own_mask = None if mask is None else mask[group]
        norm = reference.BatchNorm(X[group], SCALE, BIAS, mask=own_mask, activation="leaky_relu", alpha=0.5)
        gradients = norm.gradients(np.cos(norm.y))
        y[group], mean[group], var[group], dx[group] = norm.y, norm.mean, norm.var, gradients["x"]
        dscale += gradients["scale"]
        dbias += gradients["bias"]
    return (y, mean, var), (dx, dscale, dbias)


def by_shard_map(step, check_vma=True):
    def device(x, scale, bias, mask):
        results, (dx, *parameters) = step(x[0], scale, bias, None if mask is None else mask[0])
        stacked = jax.tree.map(lambda array: array[None], (results, dx))
        return stacked[0], (stacked[1], *(parameters if check_vma else jax.lax.psum(parameters, "data")))

    specs = {"in_specs": (DATA, P(), P(), DATA), "out_specs": (DATA, (DATA, P(), P()))}
    return jax.jit(jax.shard_map(device, mesh=make_mesh("auto"), check_vma=check_vma, **specs))


def by_mapping(transform, step):
    def run(*args):
        results, (dx, *parameters) = transform(step, axis_name="data", in_axes=(0, None, None, 0))(*args)
        return results, (dx, *(np.asarray(gradient).sum(0) for gradient in parameters))

    return run


MAPS = {
    "shard_map": by_shard_map,
    "unchecked shard_map": partial(by_shard_map, check_vma=False),
    "pmap": partial(by_mapping, lambda f, **keywords: jax.pmap(f, devices=jax.devices("cpu"), **keywords)),
    "vmap": partial(by_mapping, lambda f, **keywords: jax.jit(jax.vmap(f, **keywords))),
}


@pytest.mark.parametrize(
    ("style", "features"),
    [
        *(("shard_map", features) for features in ("", "inplace mask", "mask groups", "inplace groups")),
        *((style, features) for style in list(MAPS)[1:] for features in ("mask", "inplace groups")),
    ],
)
def test_statistics_and_gradients_are_the_whole_groups(style, features):
    mask, groups = MASK if "mask" in features else None, GROUPS if "groups" in features else None
    step = MAPS[style](partial(device_step, inplace="inplace" in features, axis_index_groups=groups))
    assert_trees_close(step(X, SCALE, BIAS, mask), expected_step(mask, groups))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_taken_outside_shard_map(check_vma):
    specs = {"in_specs": (DATA, P(), P()), "out_specs": (DATA, P(), P()), "check_vma": check_vma}
    norm = jax.shard_map(partial(jcc.batch_norm, axis_name="data"), mesh=make_mesh("auto"), **specs)
    expected = on_cpu(with_gradients(plain_batch_norm), X, SCALE, BIAS)
    assert_trees_close(jax.jit(with_gradients(norm))(X, SCALE, BIAS), expected)


def test_gradient_of_a_shared_parameter_taken_outside_vmap():
    norm = jax.vmap(partial(jcc.batch_norm, axis_name="data"), (0, None, None), (0, None, None), "data")
    expected = on_cpu(with_gradients(plain_batch_norm), X, SCALE, BIAS)
    assert_trees_close(jax.jit(with_gradients(norm))(X, SCALE, BIAS), expected)


def test_two_axes_and_second_order():
    def penalised(norm):
        return jax.grad(lambda *args: jnp.sum(with_gradients(norm)(*args)[1][0] ** 2), (0, 1, 2))

    specs = {"in_specs": (P("data", "model"), P(), P()), "out_specs": (P("data", "model"), P(), P())}
    norm = partial(jcc.batch_norm, axis_name=("data", "model"))
    norm = jax.shard_map(norm, mesh=make_mesh("auto", data=4, model=2), **specs)
    expected = on_cpu(penalised(plain_batch_norm), X, SCALE, BIAS)
    assert_trees_close(jax.jit(penalised(norm))(X, SCALE, BIAS), expected)


def test_without_an_axis_name_each_device_is_alone():
    step = by_shard_map(partial(device_step, axis_name=None))
    assert_trees_close(step(X, SCALE, BIAS, None), expected_step(None, [[i] for i in range(8)]))


def test_devices_are_weighted_by_count():
    x, mask = np.float32([0, 0, 0, 4, 9, 9])[:, None], np.arange(6)[:, None] < 4

    def statistics(x, mask):
        return jcc.batch_norm(x, mask=mask, axis_name="data")[1:]

    mesh = make_mesh("auto", data=2)
    mean, var = jax.jit(jax.shard_map(statistics, mesh=mesh, in_specs=DATA, out_specs=P()))(x, mask)
    assert (mean, var) == (1, 3)


def test_large_mean_loses_no_variance_between_devices():
    x = 1e4 + random(8, 64, 4) / 10
    norm = partial(jcc.batch_norm, axis_name="data")
    _, _, var = jax.jit(
        jax.shard_map(norm, mesh=make_mesh("auto"), in_specs=DATA, out_specs=(DATA, P(), P()))
    )(x)
    # Each device's mean is rounded to 1e-3, against a deviation of 0.1.
    np.testing.assert_allclose(var, reference.BatchNorm(x).var, rtol=0.01)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["all", "groups"])
def test_one_collective_forward_and_one_backward(groups, inplace):
    def device(x, scale, bias, mask, backward):
        keywords = {"mask": mask, "inplace": inplace, "axis_name": "data", "axis_index_groups": groups}
        if groups:  # Each group has its own gradients, which the caller sums.
            scale, bias = jax.lax.pcast((scale, bias), "data", to="varying")
        norm = partial(jcc.batch_norm, **keywords)
        results = (with_gradients(norm) if backward else norm)(x, scale, bias)
        return jax.tree.map(lambda array: array[None], results)

    def lowered(backward):
        specs = {"in_specs": (DATA, P(), P(), DATA), "out_specs": DATA}
        step = jax.shard_map(partial(device, backward=backward), mesh=make_mesh("auto"), **specs)
        return cuda_text(step, X, SCALE, BIAS, MASK, implementation="cuda")

    texts = [lowered(backward) for backward in (False, True)]
    assert [len(re.findall(r"stablehlo\.(all_|collective_|reduce_scatter)", text)) for text in texts] == [
        1,
        2,
    ]
    assert call_names(texts[1]) == [
        "norm_apply",
        "norm_backward_apply",
        "norm_backward_reduce",
        "norm_statistics",
    ]


def test_groups_that_leave_a_device_out_are_an_error():
    with pytest.raises(ValueError, match="axis_index_groups"):
        by_shard_map(partial(device_step, axis_index_groups=[[0, 1], [2, 3]]))(X, SCALE, BIAS, None)
