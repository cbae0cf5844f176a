"""Our own kernels as a back end."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from ..._base.errors import UnsupportedError
from ..._passes.base import Pass
from ..._passes.problem import Problem
from . import depthwise, norm_kernels


def _route(pass_: Any, operands: Sequence[Any], limit: int) -> Any:
    options = dataclasses.replace(pass_.options, workspace_limit_mb=limit / 2**20)
    pass_ = dataclasses.replace(pass_, options=options)
    if pass_.name in ("fprop", "dgrad", "wgrad"):
        return depthwise.route(Problem.of(pass_, *operands[:2]))
    if pass_.name == "depthwise_norm_backward":
        return depthwise.backward_route(pass_, *operands)
    if pass_.name.startswith("norm_"):
        return norm_kernels.route(pass_, *operands)
    raise UnsupportedError(f"we have no kernel for {pass_.name}")


def configurations(pass_: Pass, operands: Sequence[Any]) -> list[str]:
    engine = _route(pass_, operands, 2**50).engine
    if pass_.name not in ("fprop", "dgrad", "wgrad"):
        return [""]
    return ["sliding" if engine.endswith("sliding") else "strips"]


def workspace(pass_: Pass, operands: Sequence[Any], configuration: str, limit: int) -> int:
    return _route(pass_, operands, limit).workspace


def runner(
    pass_: Pass, operands: Sequence[Any], configuration: str, workspace: int
) -> Callable[..., list[Array]]:
    return _route(pass_, operands, workspace).run
