"""The compiled extension, and calls into it."""

import dataclasses
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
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
    workspace: int,
    **layout: Any,
) -> list[Array]:
    """A custom call. The workspace is one more result, so XLA allocates it and the handler never has to."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    scratch = jax.ShapeDtypeStruct((workspace,), "uint8")
    *outputs, _ = jax.ffi.ffi_call(f"jcc_{target}", [*types, scratch], **layout)(*operands, **attributes)
    return outputs


class Needs(NamedTuple):
    workspace: int
    cycles: float  # Apart from waiting for memory. It is 0 for a kernel that has no model of them.


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A call to one of our kernels: `Call` in cpp/handlers/call.h. An array needs only a shape and dtype."""

    kernel: str
    operands: dict[str, Any]
    results: dict[str, Any]
    settings: dict[str, Any]  # Numbers, or lists of them.
    configuration: str = ""

    @property
    def _numbers(self) -> dict[str, np.ndarray]:
        return {name: np.array(value, np.float64, ndmin=1) for name, value in self.settings.items()}

    def check(self, limit: int) -> Needs:
        """Has the kernel check the call, as it will before each launch."""
        arrays = [(name, str(v.dtype), v.shape) for name, v in (self.operands | self.results).items()]
        numbers = {name: values.tolist() for name, values in self._numbers.items()}
        try:
            return Needs(*extension().check_call(self.kernel, self.configuration, arrays, numbers, limit))
        except ValueError as error:
            raise UnsupportedError(str(error)) from None

    def __call__(self, operands: Sequence[Array], workspace: int = 0, overwrites: str = "") -> list[Array]:
        """The first result may take the memory of the operand that it `overwrites`."""
        names = {"kernel": self.kernel, "configuration": self.configuration}
        attributes = self._numbers | names | {"arrays": " ".join([*self.operands, *self.results])}
        aliases = {list(self.operands).index(overwrites): 0} if overwrites else {}
        results = list(self.results.values())
        return call(self.kernel, results, operands, attributes, workspace, input_output_aliases=aliases)
