"""One primitive that runs any pass, and the rules that it has for all of them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.dispatch import (
    prim_requires_devices_during_lowering,  # JAX has no public way to ask for devices.
)
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from .._passes.base import Pass
from .._passes.conv import ConvPass
from .._passes.depthwise_backward import DepthwiseBackward
from .._tuning import dispatch
from . import derivatives, sharding

pass_p = Primitive("jcc_pass")
# Its own primitive, so that only shards are planned: custom_partitioning traces the global shapes too.
_shard_p = Primitive("jcc_shard")


def run_pass(pass_: Pass, *operands: Array | None) -> list[Array]:
    """Runs a pass, with derivatives of any order in both modes. An operand that is None is left out."""
    present = [operand for operand in operands if operand is not None]
    return pass_p.bind(*sharding.align(pass_.data_operands(), present), pass_=pass_)


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, pass_: Pass) -> tuple[list[Array], list[int]]:
    size = next(operand.shape[dim] for operand, dim in zip(operands, dims) if dim is not None)
    is_data = pass_.data_operands()
    stacks = [batching.bdim_at_front(operand, dim, size) for operand, dim in zip(operands, dims)]
    results = pass_.results(*(jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype) for stack in stacks))
    if size == 0:
        return [jnp.zeros_like(stacks[0], r.dtype, (0, *r.shape)) for r in results], [0] * len(results)

    if all(r.kind == "data" for r in results) and all(
        data or dim is None for data, dim in zip(is_data, dims)
    ):
        # Only data is mapped: more samples. N stays major, and so stays sharded.
        merged = (
            lax.collapse(jnp.moveaxis(stack, 0, 1), 0, 2) if data else operand
            for operand, stack, data in zip(operands, stacks, is_data)
        )
        outs = [
            out.reshape(r.shape[0], size, *r.shape[1:]) for r, out in zip(results, run_pass(pass_, *merged))
        ]
        return outs, [1] * len(outs)

    # Otherwise more channels. A mask may have one channel for all, which the members cannot share.
    channels = stacks[0].shape[-1]
    stacks = [jnp.broadcast_to(s, (*s.shape[:-1], channels)) if s.dtype == bool else s for s in stacks]
    outs = run_pass(pass_.stacked(size), *(lax.collapse(jnp.moveaxis(stack, 0, -2), -2) for stack in stacks))
    outs = [out.reshape(*r.shape[:-1], size, r.shape[-1]) for r, out in zip(results, outs)]
    return outs, [out.ndim - 2 for out in outs]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, pass_: Pass
) -> tuple[list[Array], list[Array]]:
    outs = run_pass(pass_, *primals)
    if isinstance(pass_, ConvPass):
        return outs, derivatives.conv_tangents(run_pass, pass_, outs, primals, tangents)
    if isinstance(pass_, DepthwiseBackward):
        return outs, derivatives.tangents_of(functools.partial(pass_.apart, run_pass), primals, tangents)
    return outs, derivatives.tangents_of(pass_.twin, primals, tangents)


def _lower(ctx: Any, *operands: Any, pass_: Pass) -> Any:
    run = functools.partial(_shard_p.bind, pass_=pass_)
    # custom_partitioning has no autodiff or vmap rule, so it appears only now, after both.
    if getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
        fingerprint = dispatch.fingerprint(pass_, ctx.module_context.platforms)
        mesh = getattr(ctx.module_context.axis_context, "abstract_mesh", None)
        run = functools.partial(sharding.partitioned, pass_, run, fingerprint, mesh)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


def _lower_shard(platform: str, ctx: Any, *operands: Any, pass_: Pass) -> Any:
    def run(*operands: Array) -> list[Array]:
        outs = dispatch.route(pass_, platform, *operands).run(*operands)
        return [sharding.vary_like(out, sharding.varying_axes(operands[0])) for out in outs]

    # An `enable_x64` block inside a jitted function has ended by now.
    with jax.enable_x64(jax.enable_x64.value or ctx.avals_in[0].dtype == "float64"):
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in (pass_p, _shard_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *operands, pass_: sharding.result_types(pass_, *operands))
pass_p.def_impl(functools.partial(xla.apply_primitive, pass_p))
ad.primitive_jvps[pass_p] = _jvp
ad.primitive_transposes[pass_p] = functools.partial(derivatives.conv_transposes, run_pass)
batching.primitive_batchers[pass_p] = lambda operands, dims, pass_: sharding.batch_locally(
    functools.partial(_batch, pass_=pass_), operands, dims
)
mlir.register_lowering(pass_p, _lower)
# JAX looks for custom_partitioning before lowering, to decide whether to supply the devices that it needs.
prim_requires_devices_during_lowering.add(pass_p)
mlir.register_lowering(_shard_p, functools.partial(_lower_shard, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_shard_p, functools.partial(_lower_shard, _platform), platform=_platform)
