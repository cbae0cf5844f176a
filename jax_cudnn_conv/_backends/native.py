"""The compiled extension, and calls into it."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax import Array

from .._base.errors import UnsupportedError


def _load() -> Any:
    """The extension with its handlers registered, or the ImportError. Starts no backend."""
    try:
        module = importlib.import_module("jax_cudnn_conv._ext")
    except ImportError as error:
        return error
    jax.ffi.register_ffi_type("jcc_held_plans", module.held_plans_type(), platform="CUDA")
    for name, stages in module.handlers().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return module


_extension = _load()


def extension() -> Any:
    if isinstance(_extension, ImportError):
        raise UnsupportedError(
            f"jax_cudnn_conv in {Path(__file__).parents[1]} has no compiled extension ({_extension}). "
            "A source checkout hides an installed package: run from another folder, or install with "
            "`pip install -e .`. implementation='xla' runs without the extension."
        )
    return _extension


def call(
    target: str,
    results: Sequence[Any],
    operands: Sequence[Array],
    attributes: dict[str, Any],
    workspace: int | None = None,
    **layout: Any,
) -> list[Array]:
    """A custom call. A workspace is one more result, so XLA allocates it and the handler never has to."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    scratch = [] if workspace is None else [jax.ShapeDtypeStruct((workspace,), "uint8")]
    return list(jax.ffi.ffi_call(f"jcc_{target}", types + scratch, **layout)(*operands, **attributes))[
        : len(types)
    ]
