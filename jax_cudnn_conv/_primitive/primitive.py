"""One primitive that runs any pass, and the rules that it has for all of them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from .._base import jax_internals
from .._passes.base import Pass
from .._tuning import dispatch
from . import members, sharding

pass_p = Primitive("jcc_pass")
# Its own primitive, so that only shards are planned: custom_partitioning traces the global shapes too.
_shard_p = Primitive("jcc_shard")


def run_pass(pass_: Pass, *operands: Array | None) -> list[Array]:
    """Runs a pass, with derivatives of any order in both modes. An operand that is None is left out."""
    present = [operand for operand in operands if operand is not None]
    return pass_p.bind(*sharding.align(list(pass_.operands().values()), present), pass_=pass_)


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, pass_: Pass) -> Any:
    return sharding.batch_locally(functools.partial(members.run_as_one, run_pass, pass_), operands, dims)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, pass_: Pass
) -> tuple[list[Array], list[Array]]:
    results = run_pass(pass_, *primals)
    return results, pass_.tangents(run_pass, results, primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, pass_: Pass) -> list[Any]:
    return pass_.cotangents(run_pass, cotangents, operands)


def _lower(ctx: Any, *operands: Any, pass_: Pass) -> Any:
    run = functools.partial(_shard_p.bind, pass_=pass_)
    # custom_partitioning has no autodiff or vmap rule, so it appears only now, after both.
    if not jax_internals.is_for_one_device(ctx):
        fingerprint = dispatch.fingerprint(pass_, jax_internals.platforms(ctx))
        run = functools.partial(
            sharding.partitioned, pass_, run, fingerprint, jax_internals.program_mesh(ctx)
        )
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


def _lower_shard(platform: str, ctx: Any, *operands: Any, pass_: Pass) -> Any:
    def run(*operands: Array) -> list[Array]:
        outs = dispatch.decide(pass_, platform, *operands).run(*operands)
        return [sharding.vary_like(out, sharding.varying_axes(operands[0])) for out in outs]

    # An `enable_x64` block inside a jitted function has ended by now.
    with jax.enable_x64(jax.enable_x64.value or ctx.avals_in[0].dtype == "float64"):
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in (pass_p, _shard_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *operands, pass_: sharding.result_types(pass_, *operands))
pass_p.def_impl(functools.partial(xla.apply_primitive, pass_p))
ad.primitive_jvps[pass_p] = _jvp
ad.primitive_transposes[pass_p] = _transpose
batching.primitive_batchers[pass_p] = _batch
mlir.register_lowering(pass_p, _lower)
# JAX looks for custom_partitioning before lowering, to decide whether to supply the devices that it needs.
jax_internals.ask_for_devices(pass_p)
mlir.register_lowering(_shard_p, functools.partial(_lower_shard, "another platform"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_shard_p, functools.partial(_lower_shard, _platform), platform=_platform)
