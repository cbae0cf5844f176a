"""Runs a traced program with its chains fused, and those of the programs inside it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from .._fusion.chain import open_ends
from .._passes.base import has_symbolic_size
from .graphs import reading
from .graphs.activations import find_activations
from .graphs.borders import find_borders
from .graphs.casts import cast_before_copying
from .graphs.channels_last import make_channels_last
from .graphs.crops import fold_crops
from .graphs.kernels import mark_kernel_arithmetic
from .graphs.padding import fold_padding
from .graphs.regions import read_custom_functions
from .graphs.repeats import find_repeats
from .graphs.reshaped_pools import find_reshaped_pools
from .graphs.resizes import find_resizes
from .graphs.shuffles import fold_shuffles
from .graphs.stuffing import find_stuffing
from .matching.borders import fold_borders
from .matching.channel_norms import replace_channel_norms
from .matching.dense_layers import join_dense_layers
from .matching.early_activations import join_early_activations
from .matching.fixed_norms import fold_norms_together
from .matching.hidden_layers import join_hidden_layers
from .matching.kernel_casts import cast_kernels_together, leave_casts_to_layers
from .matching.learned_activations import join_learned_activations
from .matching.leftovers import label_leftovers
from .matching.links import add_links
from .matching.measuring import measure_ahead
from .matching.mobile_blocks import join_mobile_blocks
from .matching.normed_convs import join_normed_convs
from .matching.prologues import add_prologues
from .matching.replacing import replace_chains
from .matching.resampling import arrange_resizes, gather_borders
from .matching.skips import hand_on_skips
from .matching.statistics import join_statistics
from .mixed import products
from .mixed.narrowing import narrow
from .nested import Retracer, closed, is_higher_order

_STEPS = (
    read_custom_functions,
    find_activations,
    find_repeats,
    find_reshaped_pools,
    find_resizes,
    find_borders,
    find_stuffing,
    narrow,
    mark_kernel_arithmetic,
    make_channels_last,
    cast_before_copying,
    fold_padding,
    fold_crops,
    fold_shuffles,
    arrange_resizes,
    replace_channel_norms,
    replace_chains,
    fold_borders,
    gather_borders,
    measure_ahead,
    add_prologues,
    add_links,
    join_early_activations,
    join_learned_activations,
    hand_on_skips,
    leave_casts_to_layers,
    join_normed_convs,
    join_hidden_layers,
    join_statistics,
    label_leftovers,
    fold_norms_together,
    join_mobile_blocks,
    join_dense_layers,
    cast_kernels_together,
)


def run_fused(traced: Any, *arrays: Array) -> list[Array]:
    """`traced` is a closed jaxpr whose convolutions are passes already."""
    graph, tracers = reading.read(traced, _bind)
    values = (value for node in graph.nodes() for value in node.outputs)
    with open_ends(False):
        if not has_symbolic_size(values):
            for step in _STEPS:
                step(graph)
        return graph(*tracers, *arrays)


def _is_worth_reading(eqn: core.JaxprEqn) -> bool:
    return products.is_cast(eqn) or any(getattr(variable.aval, "ndim", 0) > 2 for variable in eqn.outvars)


_retracer = Retracer(lambda jaxpr: functools.partial(run_fused, jaxpr), _is_worth_reading)


def _bind(eqn: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
    params = eqn.params
    if eqn.primitive.name == "shard_map":
        return jax.shard_map(
            lambda *shards: tuple(run_fused(closed(params["jaxpr"]), *shards)),
            axis_names=params["newly_manual_axes"],
            **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        )(*operands)
    changes = _retracer.params(params) if is_higher_order(eqn.primitive, params) else {}
    return reading.bind(eqn, *operands, **changes)
