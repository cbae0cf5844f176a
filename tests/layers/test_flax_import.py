"""The group norms and pools beside Flax's, and a model in which only the import has changed."""

import flax.linen as stock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.programs import (  # noqa: F401
    assert_trees_close,
    call_names,
    cuda_text,
    no_tf32,
    on_cpu,
    random,
    with_gradients,
)

import jax_cudnn_conv as jcc

X = random(3, 6, 5, 8)
NORMS = [
    ("GroupNorm", {"num_groups": 2}, True),
    ("GroupNorm", {"num_groups": None, "group_size": 2, "use_scale": False, "epsilon": 0.1}, True),
    ("GroupNorm", {"num_groups": 2, "reduction_axes": (1, 3)}, False),
    ("InstanceNorm", {"use_bias": False}, True),
    ("InstanceNorm", {"feature_axes": 1}, False),
]


def perturbed(variables):
    return jax.tree.map(lambda leaf: leaf + random(*leaf.shape) / 4, variables)


@pytest.mark.parametrize(("name", "settings", "is_native"), NORMS)
def test_linen_norms(name, settings, is_native):
    ours, theirs = (getattr(library, name)(**settings) for library in (jcc.linen, stock))
    variables = theirs.init(jax.random.key(0), X)
    assert_trees_close(ours.init(jax.random.key(0), X), variables)
    variables = perturbed(variables)
    assert_trees_close(
        jax.jit(with_gradients(ours.apply))(variables, X), on_cpu(with_gradients(theirs.apply), variables, X)
    )
    assert bool(call_names(cuda_text(ours.apply, variables, X))) == is_native


@pytest.mark.parametrize(("name", "settings"), [("GroupNorm", {"num_groups": 4}), ("InstanceNorm", {})])
def test_nnx_norms(name, settings):
    ours, theirs = (getattr(library, name)(8, **settings, rngs=nnx.Rngs(0)) for library in (jcc.nnx, nnx))
    state = perturbed(nnx.state(theirs))
    nnx.update(ours, state)
    nnx.update(theirs, state)
    assert_trees_close(jax.jit(with_gradients(lambda x: ours(x)))(X), with_gradients(theirs)(X))
    assert call_names(cuda_text(lambda x: ours(x), X))


def test_a_wrong_number_of_groups_gets_flaxs_error():
    with pytest.raises(ValueError, match="does not divide"):
        jcc.linen.GroupNorm(3).init(jax.random.key(0), X)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    ("x", "arguments"),
    [(X, ((2, 3),)), (X[0], ((3, 3), (2, 1), "SAME")), (X, ((2,), (2,), "SAME"))],
    ids=["plain", "no batch", "two batches"],
)
def test_pools(name, x, arguments):
    ours, theirs = (
        with_gradients(lambda x, library=library: getattr(library, name)(x, *arguments))
        for library in (jcc.nnx, stock)
    )
    assert_trees_close(jax.jit(ours)(x), on_cpu(theirs, x))


@pytest.mark.parametrize(("ours", "theirs"), [(jcc.linen, stock), (jcc.nnx, nnx)], ids=["linen", "nnx"])
def test_every_other_name_is_flaxs(ours, theirs):
    others = [name for name in dir(theirs) if not name.startswith("_") and name not in ours.__all__]
    assert {"Module", "relu", "LayerNorm"} <= {*others} <= {*dir(ours)}
    assert [name for name in others if getattr(ours, name) != getattr(theirs, name)] == []


def test_a_norm_without_its_activation_leaves_its_arithmetic_for_xla_to_join():
    """A custom call there would hide the residual and the ReLU, and XLA would keep one more image."""

    def calls(layer):
        variables = jax.eval_shape(layer.init, jax.random.key(0), X)
        step = with_gradients(lambda variables, x: stock.relu(layer.apply(variables, x, mutable=True)[0] + x))
        return call_names(cuda_text(step, variables, jnp.asarray(X)))

    assert calls(jcc.linen.BatchNorm(False)) == calls(jcc.linen.GroupNorm(2)) == ["norm_statistics"]
    assert "norm_apply" in calls(jcc.linen.BatchNorm(False, activation="relu"))


def test_integers_are_pooled_by_flax():
    x = np.arange(8, dtype=np.int32).reshape(1, 4, 2)
    np.testing.assert_array_equal(jcc.linen.avg_pool(x, (2,)), stock.avg_pool(x, (2,)))
